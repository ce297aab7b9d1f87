"""Reads a model's tokenizer and chat template, and finds the words that are one token each.

A prompt that is made of such words has a known length, without having to be encoded.
"""

import functools
import json
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import CompiledTokenizer, Tokenizer

from orchestrator.bench.tokenization.tiktoken import as_tokenizer_json
from orchestrator.node.simulator.words import WORDS
from orchestrator.spec.diagnostics import InputError

# A function that returns one file of a model's folder by its name, or None if there is none.
ReadFile = Callable[[str], bytes | None]
# Whether the model's chat template is required, used only if the model has one, or ignored.
TemplateUse = Literal["always", "if any", "never"]

MAX_WORDS = 8192
_WORD = re.compile(r"[Ġ▁]?([a-z][a-z0-9]{1,11})")
# From V3.2 on, DeepSeek's chat format is Python code. This is what it puts around one question.
_DEEPSEEK_USER = "<\uff5cUser\uff5c>"
_DEEPSEEK_TEMPLATE = (
    f"<\uff5cbegin\u2581of\u2581sentence\uff5c>{_DEEPSEEK_USER}",
    "<\uff5cAssistant\uff5c><think>",
)
_PLACEHOLDER = "\ue000"  # A private-use character, which stands for the question in a template.


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokenizer and chat template, with words that are each exactly one token."""

    name: str
    words: list[str]
    tokenizer: CompiledTokenizer | None = None  # None for the simulator, where a word is a token.
    before: str = ""  # The text that the chat template puts before a question.
    after: str = ""  # The text that the chat template puts after a question.
    definition: bytes = b""  # The content of tokenizer.json.

    @property
    def size(self) -> int:
        """The number of token ids, without the added special tokens."""
        return self.tokenizer.get_vocab_size(False) if self.tokenizer else len(self.words)

    @property
    def overhead(self) -> int:
        """The tokens that every prompt has besides its words, such as the chat template's."""
        return self.count_with_template(f" {self.words[0]}") - 1

    def encode(self, text: str) -> list[int]:
        """Return a text's token ids, without the special tokens that the server adds."""
        if not self.tokenizer:
            return [0] * len(text.split())
        return self.tokenizer.encode(
            text, add_special_tokens=False, padding=None, truncation=None
        ).ids

    def count_with_template(self, text: str) -> int:
        """Return how many tokens a text has once the chat template is put around it."""
        return len(self.encode(self.before + text + self.after))


def simulated_vocabulary() -> Vocabulary:
    return Vocabulary("simulated", WORDS)


def load_vocabulary(name: str, read: ReadFile, template_use: TemplateUse) -> Vocabulary | None:
    """Load a model's tokenizer, or return None if it has no tokenizer.json or tiktoken.model."""
    definition = read("tokenizer.json") or _convert_tiktoken(name, read)
    if definition is None:
        return None
    vocabulary = _parse_tokenizer(name, definition)
    before, after = _chat_template(name, read, template_use)
    return replace(vocabulary, before=before, after=after)


# Finding the words takes seconds, and a run needs them before its launch and again for its sweep.
@functools.lru_cache(maxsize=1)
def _parse_tokenizer(name: str, definition: bytes) -> Vocabulary:
    """Return the vocabulary of a tokenizer.json, with its one-token words and no chat template."""
    try:
        tokenizer = Tokenizer.from_str(definition.decode("utf-8-sig")).compile()
    except Exception as error:  # The library raises plain Exception for a malformed file.
        raise _unusable(name, f"its tokenizer.json cannot be read: {error}") from None

    count_tokens = Vocabulary(name, [], tokenizer).count_with_template
    ids = tokenizer.get_vocab(with_added_tokens=False)
    matches = [_WORD.fullmatch(token) for token in sorted(ids, key=lambda token: ids[token])]
    candidates = list(dict.fromkeys(match[1] for match in matches if match))[: 2 * MAX_WORDS]
    # Some tokenizers add a token at the start of any text, so a word is judged by its repeat.
    alone = {word: count_tokens(f" {word}") for word in candidates}
    words = [word for word in candidates if count_tokens(f" {word} {word}") == alone[word] + 1]
    if len(words) < 2:
        raise _unusable(name, "it has no plain words that are single tokens")
    usual_count, _ = Counter(alone[word] for word in words).most_common(1)[0]
    words = [word for word in words if alone[word] == usual_count][:MAX_WORDS]
    return Vocabulary(name, words, tokenizer, definition=definition)


def _convert_tiktoken(name: str, read: ReadFile) -> bytes | None:
    """Return the model's tiktoken.model as a tokenizer.json, or None if it has no such file."""
    model = read("tiktoken.model")
    if model is None:
        return None
    try:
        return as_tokenizer_json(model, json.loads(read("tokenizer_config.json") or b"{}"))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        remedy = "Check that the file was downloaded completely, and is not a Git LFS pointer."
        raise _unusable(name, f"its tiktoken.model cannot be read: {error}", remedy) from None


def _chat_template(name: str, read: ReadFile, use: TemplateUse) -> tuple[str, str]:
    """Return the text that the model's chat template puts before and after one question."""
    if use == "never":
        return "", ""
    remedy = "Name another tokenizer with --tokenizer, or pass --no-chat-template."
    try:
        config = json.loads(read("tokenizer_config.json") or b"{}")
        template = (read("chat_template.jinja") or b"").decode() or config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if template:
            before, after = _render_question(template, config).split(_PLACEHOLDER)
            return before, after
        if _is_deepseek(read):
            return _DEEPSEEK_TEMPLATE
    except (TemplateError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _unusable(name, f"its chat template fails: {error}", remedy) from None
    if use == "always":
        raise _unusable(name, "it has no chat template", remedy)
    return "", ""


def _render_question(template: str, config: dict[str, Any]) -> str:
    """Render a Jinja chat template for one user message, with _PLACEHOLDER as the message's text.

    `config` is the model's tokenizer_config.json, which names the special tokens.
    """

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    special_tokens = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token")
    }
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return sandbox.from_string(template).render(
        special_tokens,
        messages=[{"role": "user", "content": _PLACEHOLDER}],
        add_generation_prompt=True,
        raise_exception=raise_exception,
        strftime_now=time.strftime,
    )


def _is_deepseek(read: ReadFile) -> bool:
    model_type = json.loads(read("config.json") or b"{}").get("model_type", "")
    if model_type.startswith("deepseek_v"):
        return True
    return _DEEPSEEK_USER.encode() in (read("tokenizer.json") or b"")


def _unusable(
    name: str, why: str, remedy: str = "Name another tokenizer with --tokenizer."
) -> InputError:
    return InputError.of("bad-tokenizer", f"the tokenizer {name} cannot be used: {why}", remedy)
