"""Words that are one token each, so that a prompt's length is known without encoding it."""

import itertools
import json
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from orchestrator.diagnostics import InputError

# Returns one file of a model's folder, by name, or None.
ReadFile = Callable[[str], bytes | None]

MAX_WORDS = 8192
_WORD = re.compile(r"[Ġ▁]?([a-z][a-z0-9]{1,11})")
_CONTENT = "\ue000"


@dataclass(frozen=True)
class Vocabulary:
    name: str
    words: list[str]
    count: Callable[[str], int]  # tokens in a text, without those that the server adds
    before: str = ""  # the chat template, on each side of a prompt
    after: str = ""

    @property
    def overhead(self) -> int:
        """The tokens in a prompt besides its words."""
        return self.count(f"{self.before} {self.words[0]}{self.after}") - 1


def simulated_vocabulary() -> Vocabulary:
    """The simulator counts one token for each word."""
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    words = ["".join(pair) for pair in itertools.product(syllables, repeat=2)]
    return Vocabulary("simulated", words, lambda text: len(text.split()))


def load_vocabulary(name: str, read: ReadFile, chat_template: bool) -> Vocabulary | None:
    """None if the folder has no tokenizer.json."""
    if (definition := read("tokenizer.json")) is None:
        return None
    try:
        tokenizer = Tokenizer.from_str(definition.decode("utf-8-sig")).compile()
    except Exception as error:  # the library raises plain Exception for a malformed file
        raise _unusable(name, f"its tokenizer.json cannot be read: {error}") from None

    def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None))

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
    return Vocabulary(name, words, count, *(_chat_template(name, read) if chat_template else ()))


def _chat_template(name: str, read: ReadFile) -> tuple[str, str]:
    remedy = "Name another with --tokenizer, or pass --no-chat-template."
    try:
        config = json.loads(read("tokenizer_config.json") or b"{}")
        template = (read("chat_template.jinja") or b"").decode() or config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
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


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _unusable(name: str, why: str, remedy: str = "Name another with --tokenizer.") -> InputError:
    return InputError.of("bad-tokenizer", f"the tokenizer {name} cannot be used: {why}", remedy)
