"""Prompts for copying, editing and code, made from public ones."""

from client import Prompt

COPY = "Repeat this text exactly, word for word, and write nothing else.\n\n"
EDIT = "Correct the spelling mistakes in this text. Write only the corrected text.\n\n"
CODE = "Complete this Python function.\n\n```python\n{}```"
PASSAGE_CHARACTERS = 500
WORDS_PER_MISTAKE = 20


def copying(prompts: list[Prompt]) -> list[Prompt]:
    return [Prompt("copying", COPY + passage) for passage in _passages(prompts)]


def editing(prompts: list[Prompt]) -> list[Prompt]:
    return [Prompt("editing", EDIT + _misspell(passage)) for passage in _passages(prompts)]


def code(functions: list[Prompt]) -> list[Prompt]:
    return [Prompt("code", CODE.format(function.text)) for function in functions]


def _passages(prompts: list[Prompt]) -> list[str]:
    """The start of each long prompt."""
    texts = [prompt.text.removeprefix("Summarize: ") for prompt in prompts if len(prompt.text) > 2 * PASSAGE_CHARACTERS]
    return [text[:PASSAGE_CHARACTERS].rpartition(" ")[0] for text in texts]


def _misspell(text: str) -> str:
    """Swap the second and third letters of every so many words."""
    words = text.split(" ")
    for index in range(WORDS_PER_MISTAKE // 2, len(words), WORDS_PER_MISTAKE):
        word = words[index]
        words[index] = word[:1] + word[2:3] + word[1:2] + word[3:]
    return " ".join(words)
