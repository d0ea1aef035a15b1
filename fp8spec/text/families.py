"""The parsers that a model gets when none is named."""

from dataclasses import dataclass
from pathlib import Path

from fp8spec.models.checkpoint import read_json
from fp8spec.text.chat import ChatTemplate


@dataclass(frozen=True)
class Parsers:
    tools: str | None = None
    reasoning: str | None = None


_BY_TYPE = {
    **dict.fromkeys(("glm4_moe", "glm4v_moe"), Parsers("glm45", "glm45")),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), Parsers("qwen3_coder", "qwen3")),
    **dict.fromkeys(("gemma4", "gemma4_text"), Parsers("gemma4", "gemma4")),
    **dict.fromkeys(("kimi_k2", "kimi_k25"), Parsers("kimi_k2", "kimi_k2")),
    "minimax_m2": Parsers("minimax_m2", "minimax_m2"),
    "gpt_oss": Parsers("openai", "openai_gptoss"),
    "deepseek_v3": Parsers("deepseek_v3", "deepseek_r1"),
}
_BY_FORMAT = {"kimi_k2": "kimi_k2", "deepseek_v31": "deepseek_v3"}  # reasoning parsers, where one type has several


def model_types(folder: Path | None) -> list[str]:
    """A wrapper's, and its text model's. Dummy weights have no folder."""
    config = read_json(folder / "config.json") if folder else {}
    return [str(part.get("model_type")) for part in (config, config.get("text_config")) if isinstance(part, dict)]


def parsers_for(types: list[str], template: ChatTemplate) -> Parsers:
    """The type says whether a model has parsers. The format that its template writes prevails over the type's."""
    usual = next((_BY_TYPE[name] for name in types if name in _BY_TYPE), None)
    if usual is None or not template.source:
        return Parsers()
    written = template.syntax.tool_format
    return Parsers(written or usual.tools, _BY_FORMAT.get(written or "", usual.reasoning))
