"""Words that are one token each, so that a prompt's length is known without encoding it."""

import json
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import CompiledTokenizer, Tokenizer

from orchestrator.bench.tokenization.tiktoken import as_tokenizer_json
from orchestrator.node.simulator.words import WORDS
from orchestrator.spec.diagnostics import InputError

# Returns one file of a model's folder, by name, or None.
ReadFile = Callable[[str], bytes | None]
TemplateUse = Literal["always", "if any", "never"]

MAX_WORDS = 8192
_WORD = re.compile(r"[Ġ▁]?([a-z][a-z0-9]{1,11})")
# From V3.2 on, DeepSeek's chat format is Python code. This is what it puts around one question.
_DEEPSEEK_USER = "<\uff5cUser\uff5c>"
_DEEPSEEK_FRAME = (
    f"<\uff5cbegin\u2581of\u2581sentence\uff5c>{_DEEPSEEK_USER}",
    "<\uff5cAssistant\uff5c><think>",
)
_CONTENT = "\ue000"


@dataclass(frozen=True)
class Vocabulary:
    name: str
    words: list[str]
    tokenizer: CompiledTokenizer | None = None  # the simulator counts one token for each word
    before: str = ""  # the chat template, on each side of a prompt
    after: str = ""
    definition: bytes = b""  # its tokenizer.json

    @property
    def size(self) -> int:
        return self.tokenizer.get_vocab_size(False) if self.tokenizer else len(self.words)

    @property
    def overhead(self) -> int:
        """The tokens in a prompt besides its words."""
        return self.count_wrapped(f" {self.words[0]}") - 1

    def encode(self, text: str) -> list[int]:
        """Without the tokens that the server adds."""
        if not self.tokenizer:
            return [0] * len(text.split())
        return self.tokenizer.encode(
            text, add_special_tokens=False, padding=None, truncation=None
        ).ids

    def count_wrapped(self, text: str) -> int:
        return len(self.encode(self.before + text + self.after))


def simulated_vocabulary() -> Vocabulary:
    return Vocabulary("simulated", WORDS)


def load_vocabulary(name: str, read: ReadFile, template: TemplateUse) -> Vocabulary | None:
    """Gives None if the folder has neither a tokenizer.json nor a tiktoken.model."""
    if (definition := read("tokenizer.json") or _from_tiktoken(name, read)) is None:
        return None
    try:
        tokenizer = Tokenizer.from_str(definition.decode("utf-8-sig")).compile()
    except Exception as error:  # the library raises plain Exception for a malformed file
        raise _unusable(name, f"its tokenizer.json cannot be read: {error}") from None

    count = Vocabulary(name, [], tokenizer).count_wrapped
    ids = tokenizer.get_vocab(with_added_tokens=False)
    matches = filter(None, map(_WORD.fullmatch, sorted(ids, key=ids.__getitem__)))
    candidates = list(dict.fromkeys(match[1] for match in matches))[: 2 * MAX_WORDS]
    # Some tokenizers add a token at the start of any text, so a word is judged by its repeat.
    alone = {word: count(f" {word}") for word in candidates}
    words = [word for word in candidates if count(f" {word} {word}") == alone[word] + 1]
    if len(words) < 2:
        raise _unusable(name, "it has no plain words that are single tokens")
    usual = Counter(alone[word] for word in words).most_common(1)[0][0]
    words = [word for word in words if alone[word] == usual][:MAX_WORDS]
    return Vocabulary(name, words, tokenizer, *_chat_template(name, read, template), definition)


def _from_tiktoken(name: str, read: ReadFile) -> bytes | None:
    if (model := read("tiktoken.model")) is None:
        return None
    try:
        return as_tokenizer_json(model, json.loads(read("tokenizer_config.json") or b"{}"))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        remedy = "Check that it was downloaded whole, and is not a Git LFS pointer."
        raise _unusable(name, f"its tiktoken.model cannot be read: {error}", remedy) from None


def _chat_template(name: str, read: ReadFile, use: TemplateUse) -> tuple[str, str]:
    if use == "never":
        return "", ""
    remedy = "Name another with --tokenizer, or pass --no-chat-template."
    try:
        config = json.loads(read("tokenizer_config.json") or b"{}")
        template = (read("chat_template.jinja") or b"").decode() or config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not template and _is_deepseek(read):
            return _DEEPSEEK_FRAME
        if not template and use == "if any":
            return "", ""
        if not template:
            raise _unusable(name, "it has no chat template", remedy)
        special_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token")
        }
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        rendered = sandbox.from_string(template).render(
            special_tokens,
            messages=[{"role": "user", "content": _CONTENT}],
            add_generation_prompt=True,
            raise_exception=_raise,
            strftime_now=time.strftime,
        )
        before, after = rendered.split(_CONTENT)
    except (TemplateError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _unusable(name, f"its chat template fails: {error}", remedy) from None
    return before, after


def _is_deepseek(read: ReadFile) -> bool:
    kind = json.loads(read("config.json") or b"{}").get("model_type", "")
    return kind.startswith("deepseek_v") or _DEEPSEEK_USER.encode() in (
        read("tokenizer.json") or b""
    )


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _unusable(name: str, why: str, remedy: str = "Name another with --tokenizer.") -> InputError:
    return InputError.of("bad-tokenizer", f"the tokenizer {name} cannot be used: {why}", remedy)
