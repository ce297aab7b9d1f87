"""What a row of a dataset asks for, whichever of the known forms it has."""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from orchestrator.bench.traffic.script import Speaker
from orchestrator.spec.schema.sweep import MAX_TOKENS

_Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
_Said = list[tuple[Speaker, str]]
_SPEAKERS: dict[str, Speaker] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "tool", "function", "observation"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"
    ),
}
_LENGTH_KEYS = (
    "output_length", "output_tokens", "max_completion_tokens", "max_tokens", "max_new_tokens",
)  # fmt: skip
FORMS = 'Each row needs "conversations", "messages", "prompt" or "input_length".'


class Dialogue(NamedTuple):
    said: _Said
    output_tokens: int | None
    is_one_request: bool  # Its earlier turns are history. In ShareGPT, each is a request.

    @property
    def asks(self) -> bool:
        return any(speaker == "user" and text.strip() for speaker, text in self.said)

    @property
    def characters(self) -> int:
        return sum(len(text) for _, text in self.said)


class Traced(Struct, frozen=True):
    """A row of a Mooncake trace. Equal ids stand for equal blocks of the prompt."""

    input_length: Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
    output_length: _Tokens
    hash_ids: tuple[int, ...] = ()
    timestamp: Annotated[float, Meta(ge=0, le=1e15)] | None = None  # in ms


def read_row(row: Any) -> Dialogue | Traced:
    """Raises ValueError, whose text says what is wrong with it."""
    if not isinstance(row, dict):
        raise ValueError("it is not an object")
    row = row["body"] if isinstance(row.get("body"), dict) else row  # as in OpenAI's batch files
    if any(isinstance(row.get(key), list) for key in ("data", "rows", "requests")):
        raise ValueError("it holds a list of rows, which has to be the whole file")
    system: _Said = [("system", _text(row["system"]))] if row.get("system") else []
    for key in ("conversations", "conversation", "messages"):
        if key in row:
            return Dialogue([*system, *_said(row[key], key)], _length(row), key == "messages")
    if "prompt" in row:
        answer: _Said = [("assistant", _text(row["completion"]))] if row.get("completion") else []
        return Dialogue([*system, ("user", _text(row["prompt"])), *answer], _length(row), True)
    if "input_length" in row:
        try:
            return msgspec.convert(row, Traced, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"a number does not fit: {error}") from None
    raise ValueError(f"its keys are {', '.join(row) or 'missing':.80}")


def _length(row: dict[str, Any]) -> int | None:
    key = next((key for key in _LENGTH_KEYS if row.get(key) is not None), "")
    try:
        return msgspec.convert(row.get(key), _Tokens | None, strict=False) or None
    except msgspec.ValidationError:
        raise ValueError(f'its "{key}" is not a whole number from 0 to {MAX_TOKENS}') from None


def _said(messages: Any, key: str) -> _Said:
    if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise ValueError(f'its "{key}" is not a list of messages')
    said = []
    for message in messages:
        name = str(message.get("role") or message.get("from")).strip().lower()
        if name not in _SPEAKERS:
            raise ValueError(f'"{name:.40}" is not a known role')
        said.append((_SPEAKERS[name], _text(message.get("content", message.get("value")) or "")))
    return said


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(x, dict) and "text" in x for x in content):
        return "".join(_text(part["text"]) for part in content)
    if isinstance(content, list) and content and isinstance(content[0], dict):
        raise ValueError("a message has a part that is not text, such as an image")
    if not isinstance(content, str):
        raise ValueError("a prompt or a message is not text")
    # Half of an emoji, which cutting a text leaves, is more than a tokenizer can take.
    return content if content.isascii() else content.encode(errors="replace").decode()
