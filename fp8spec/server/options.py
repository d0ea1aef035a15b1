"""The server's own options. Each field is a flag of `fp8spec serve`."""

# ruff: noqa: RUF009 (`_flag` returns a `field`)

import os
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from fp8spec.errors import Fp8SpecError

IN_IMAGE = "FP8SPEC_IN_IMAGE"  # set by the Dockerfile
KEEP_ALIVE_VARIABLE = "VLLM_HTTP_TIMEOUT_KEEP_ALIVE"
KEEP_ALIVE_SECONDS = 120  # above the 60 to 90 s for which gateways pool connections, so that they close first
DAY = 86400
# fmt: off
ToolParserName = Literal[
    "deepseek_v3", "deepseek_v31", "gemma4", "glm45", "glm47", "granite", "hermes", "kimi_k2", "llama3_json",
    "minimax_m2", "mistral", "openai", "qwen3_coder", "qwen3_xml", "none",
]
# fmt: on
ReasoningParserName = Literal[
    "deepseek_r1", "deepseek_v3", "gemma4", "glm45", "kimi_k2", "minimax_m2", "openai_gptoss", "qwen3", "none"
]


def _flag(default: Any, text: str, **bounds: float) -> Any:
    """A field with its help, and its bounds in pydantic's words. A callable default is a factory."""
    metadata = {"help": text, "bounds": bounds}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def _everything() -> list[str]:
    return ["*"]


def _keep_alive() -> float:
    text = os.environ.get(KEEP_ALIVE_VARIABLE) or KEEP_ALIVE_SECONDS
    try:
        return float(text)
    except ValueError:
        raise Fp8SpecError(f"{KEEP_ALIVE_VARIABLE} must be a number of seconds, not {text!r}") from None


@dataclass(frozen=True)
class ServerOptions:
    host: str = _flag("auto", "auto is 127.0.0.1; in the Docker image it is every interface, and needs a key")
    port: int = _flag(8000, "0 picks a free one", ge=0, le=65535)
    served_model_name: list[str] = _flag(list, "names that requests may use; replies carry the first")
    api_key: list[str] = _flag(list, "bearer tokens, each with a prefix cache of its own; VLLM_API_KEY is read too")
    root_path: str = _flag("", "the prefix under which a proxy shows the server; routes answer with or without it")
    data_parallel_size: int = _flag(1, "replicas, on the Ray cluster in RAY_ADDRESS or on a private one", ge=1, le=4096)
    data_parallel_backend: Literal["ray"] | None = _flag(None, "use Ray even for one replica")

    allowed_hosts: list[str] = _flag(
        list, "names in the Host header besides localhost, as a JSON list; any, if there is a key or an open --host"
    )
    allowed_origins: list[str] = _flag(list, "web pages that may use the server, as a JSON list (default: none)")
    allowed_methods: list[str] = _flag(_everything, "HTTP methods that those pages may use, as a JSON list")
    allowed_headers: list[str] = _flag(_everything, "headers that those pages may send, as a JSON list")
    allow_credentials: bool = _flag(False, "let those pages send cookies and client certificates")
    ssl_keyfile: str | None = _flag(None, "the private key, unless --ssl-certfile holds it")
    ssl_certfile: str | None = _flag(None, "serve HTTPS with this certificate")
    ssl_ca_certs: str | None = _flag(None, "require client certificates signed by these authorities")
    ssl_cert_reqs: int | None = _flag(
        None, "client certificates: 0 none, 1 optional, 2 required (default: 2 with --ssl-ca-certs)", ge=0, le=2
    )

    chat_template: str | None = _flag(None, "a Jinja file, or the template itself")
    default_chat_template_kwargs: dict[str, Any] = _flag(dict, "variables for the template; a request's own win")
    trust_request_chat_template: bool = _flag(False, "let requests bring their own template")
    response_role: str = _flag("assistant", "the role of chat replies")
    generation_config: str = _flag("auto", "sampling defaults: auto (the model's), vllm (neutral) or a folder")
    override_generation_config: dict[str, Any] = _flag(dict, "sampling defaults above those of --generation-config")
    enable_auto_tool_choice: bool | None = _flag(
        None, "let the model decide when to call a tool (default: on if the tool parser is chosen from the model)"
    )
    tool_call_parser: ToolParserName | None = _flag(None, "how the model writes calls (default: from the model)")
    reasoning_parser: ReasoningParserName | None = _flag(
        None, "move reasoning into a field of its own (default: from the model)"
    )

    return_tokens_as_token_ids: bool = _flag(False, "name tokens in logprobs as token_id:N")
    enable_force_include_usage: bool = _flag(False, "end every stream with its usage")
    enable_prompt_tokens_details: bool = _flag(True, "say in usage how many prompt tokens came from the cache")
    enable_request_id_headers: bool = _flag(False, "send X-Request-Id with each reply")
    enable_tokenizer_info_endpoint: bool = _flag(True, "serve /tokenizer_info, which shows the chat template")
    disable_fastapi_docs: bool = _flag(False, "do not serve /openapi.json")
    stream_interval: int = _flag(1, "least tokens in a chunk", ge=1)
    max_stream_delay: float = _flag(0.5, "seconds that a busy server may hold tokens to merge chunks", ge=0, le=10)

    max_num_queued_reqs: int = _flag(16384, "sequences being prepared, waiting or running; more get a 503", ge=1)
    max_queued_bytes: int = _flag(2**28, "in the bodies of all open requests; large ones beyond it get a 503", ge=1)
    receive_timeout: float = _flag(
        30.0, "seconds that a client may take over its headers, or pause in its body", ge=0.1, le=DAY
    )
    send_timeout: float = _flag(60.0, "seconds until a client that reads nothing is dropped", ge=0.1, le=DAY)
    keep_alive_timeout: float = _flag(
        _keep_alive,
        f"seconds that an idle connection stays open (default: {KEEP_ALIVE_VARIABLE}, or {KEEP_ALIVE_SECONDS})",
        ge=0,
        le=DAY,
    )
    stall_timeout: float = _flag(300.0, "seconds in one step until the engine counts as dead", ge=0.1, le=DAY)
    shutdown_timeout: float = _flag(30.0, "seconds that open requests get after SIGTERM", ge=0, le=DAY)

    enable_log_requests: bool = _flag(False, "log prompts and sampling options")
    enable_log_outputs: bool = _flag(False, "log the text that the model generates")
    max_log_len: int | None = _flag(None, "characters or token ids that are logged of each prompt or output", ge=0)
    disable_log_stats: bool = _flag(False, "do not log throughput every ten seconds")
    disable_uvicorn_access_log: bool = _flag(False, "log only the requests that fail")
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = _flag(
        "info", "of the HTTP server's own lines; above info, only the requests that fail are logged"
    )

    def __post_init__(self) -> None:
        self._check_values()
        self._check_together()
        if self.host == "auto" and not os.environ.get(IN_IMAGE):
            object.__setattr__(self, "host", "127.0.0.1")
        elif self.host == "auto" and self.api_key:  # without a key it stays auto, and the server refuses to listen
            object.__setattr__(self, "host", "0.0.0.0")

    def _check_values(self) -> None:
        for option in fields(self):
            bounded: Any = Annotated[option.type, Field(**option.metadata["bounds"])]
            try:
                TypeAdapter(bounded).validate_python(getattr(self, option.name), strict=True)
            except ValidationError as error:
                raise Fp8SpecError(f"--{option.name.replace('_', '-')}: {error.errors()[0]['msg']}") from None
        # Either is most likely a shell variable that was not set, and would open the server.
        if not self.host.strip():
            raise Fp8SpecError("--host is empty; 0.0.0.0 stands for every interface")
        if not all(key.strip() for key in self.api_key):
            raise Fp8SpecError("--api-key is empty")
        if self.root_path and not self.root_path.startswith("/"):
            raise Fp8SpecError("--root-path must start with /")

    def _check_together(self) -> None:
        if self.enable_auto_tool_choice and self.tool_call_parser == "none":
            raise Fp8SpecError("--enable-auto-tool-choice contradicts --tool-call-parser none")
        if self.allow_credentials and "*" in self.allowed_origins:
            raise Fp8SpecError('--allow-credentials would let any page act as its visitor; name the origins, not "*"')
        if (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs) and not self.ssl_certfile:
            raise Fp8SpecError("the --ssl flags need --ssl-certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise Fp8SpecError("--ssl-cert-reqs needs --ssl-ca-certs, to check the certificates against")
