"""Replaces each secret with a mark, which names the variable that stands for it.

Whatever orch shows or stores is made from marked text. A mark becomes <secret> for a reader, `!env`
in a topology, and "$NAME" in a script. Inside JSON a mark is escaped like any other text, which
says that the secret must be escaped there too.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from orchestrator.spec.secrets.environment import FromEnv, fill_template
from orchestrator.spec.secrets.recognition import (
    MARK,
    MASK,
    find_credentials,
    is_secret,
    is_secret_name,
    variable_for,
)

# JSON and YAML spell the control character in these ways.
MARK_PATTERN = re.compile(
    rf"(?P<edge>{MARK}|(?P<escapes>\\+)(?:u0001|x01))(?P<variable>[^\s\\{MARK}]+)(?P=edge)"
)
_PAIR = re.compile(r"((?:--?[\w-]+=)?([A-Za-z_][\w.-]*)=)(.+)", re.DOTALL)


@dataclass(frozen=True)
class EnvValue:
    """A piece of text that `!env` gave, in a form that a deployment's record can store."""

    text: str
    template: str
    values: dict[str, str]

    @classmethod
    def of(cls, text: FromEnv) -> Self:
        return cls(str(text), text.template, text.values)


@dataclass(frozen=True)
class EnvSetting:
    """Where an `EnvValue` stands in a plan."""

    owner: str  # a role or a service, or empty if it may be any
    name: str  # such as --api-key, HF_TOKEN or setup
    value: EnvValue
    is_whole: bool = False  # It is the whole value in force, which an adapter may have respelt.


class Marker:
    """Marks secrets, and remembers the variable that it chose for each.

    `taken` are variables that already have a value. The `copied` secrets are known from other
    places, and are marked wherever their text stands.
    """

    def __init__(self, taken: Mapping[str, str] | None = None, copied: Iterable[str] = ()) -> None:
        self._taken = dict(taken or {})
        self._copied = sorted(copied, key=len, reverse=True)
        self.secrets: dict[str, str] = {}  # by variable
        self.credentials: set[str] = set()  # the secrets that were recognised by their form

    def mark(self, secret: str, wanted: str) -> str:
        """Gives the mark of a secret. Its variable is `wanted`, unless that has another value."""
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        names = itertools.chain([wanted], numbered)
        variable = next(name for name in names if self._taken.setdefault(name, secret) == secret)
        self.secrets[variable] = secret
        return f"{MARK}{variable}{MARK}"

    def in_text(
        self, name: str, text: str, from_env: Sequence[EnvValue] = (), *, is_nested: bool = False
    ) -> str:
        """Marks the value of `name`. `from_env` is what `!env` gave at that place."""
        for given in [EnvValue.of(text)] if isinstance(text, FromEnv) else from_env:
            if given.text == text:
                return self._credentials_marked(name, self.in_template(given), is_nested)
        if (data := _json_in(text)) is not None:
            marked = self.in_data(name, data, from_env)
            return text if marked == data else json.dumps(marked, ensure_ascii=False)
        for given in from_env:  # It may be one line of a script, or a part of an expression.
            if piece := given.text.strip():
                pattern = rf"(?<![\w{MARK}]){re.escape(piece)}(?![\w{MARK}])"
                text = self.in_template(given).strip().join(re.split(pattern, text))
        return self._credentials_marked(name, text, is_nested)

    def in_template(self, given: EnvValue) -> str:
        return fill_template(given.template, lambda name: self.mark(given.values[name], name))

    def in_data(
        self, name: str, data: Any, from_env: Sequence[EnvValue] = (), *, is_nested: bool = False
    ) -> Any:
        """Marks maps and lists at any depth. A value goes by the nearest key or flag."""
        if isinstance(data, dict):
            # All that stands under a name such as api_keys is secret, whatever its own key is.
            holds_secrets = is_secret_name(name, is_sure=True) and name.lower().endswith("s")
            return {
                self._credentials_marked("", key, True): self.in_data(
                    f"{key}_secret" if holds_secrets else key, child, from_env, is_nested=True
                )
                for key, child in data.items()
            }
        if isinstance(data, list | tuple) and all(isinstance(word, str) for word in data):
            return list(self.in_words(data, lambda _: from_env, name))
        if isinstance(data, list | tuple):
            return [self.in_data(name, child, from_env, is_nested=is_nested) for child in data]
        if isinstance(data, str):
            return self.in_text(name, data, from_env, is_nested=is_nested)
        if type(data) is int and is_secret_name(name, is_sure=True) and is_secret(name, str(data)):
            return self.in_text(name, str(data))
        return data

    def in_words(
        self,
        words: Sequence[str],
        from_env: Callable[[str], Sequence[EnvValue]] = lambda _: (),
        name: str = "",
    ) -> tuple[str, ...]:
        """Marks a command's words. `from_env` gives what `!env` gave for a flag."""
        marked, flag = [], name
        for word in words:
            # Most words of a launch are batch sizes.
            if word.isdecimal() and not (from_env(flag) or is_secret_name(flag or name)):
                marked.append(self.in_text(flag, word) if isinstance(word, FromEnv) else word)
                continue
            is_given = isinstance(word, FromEnv) or any(word == x.text for x in from_env(flag))
            if re.match(r"--?[A-Za-z]", word) and not is_given and " " not in word.split("=")[0]:
                option, equals, value = word.partition("=")
                flag = option.lstrip("-")
                value = self._in_word(flag, value, from_env(flag)) if equals else ""
                marked.append(option + equals + value)
                flag = name if equals else flag
            else:
                marked.append(self._in_word(flag or name, word, from_env(flag)))
        return tuple(marked)

    def _in_word(self, flag: str, word: str, from_env: Sequence[EnvValue]) -> str:
        """In a word such as NAME=VALUE, no shell ends the value at a space or a quote."""
        pair = _PAIR.fullmatch(word)
        is_given = isinstance(word, FromEnv) or any(word == given.text for given in from_env)
        if pair and not is_given and is_secret_name(pair[2]) and not is_secret_name(flag):
            return pair[1] + self.in_text(pair[2], pair[3], from_env)
        return self.in_text(flag, word, from_env)

    def _credentials_marked(self, name: str, text: str, is_nested: bool) -> str:
        marked, position = "", 0
        for start, end, kind in find_credentials(name, text, is_nested):
            self.credentials.add(text[start:end])
            known = (variable for variable, x in self.secrets.items() if x == text[start:end])
            wanted = next(known, variable_for("_".join(filter(None, (name, kind))) or "secret"))
            marked += text[position:start] + self.mark(text[start:end], wanted)
            position = end
        text = marked + text[position:]
        for secret in self._copied:
            if secret in text:
                text = self._copies_marked(name, text, secret)
        return text

    def _copies_marked(self, name: str, text: str, secret: str) -> str:
        known = (variable for variable, value in self._taken.items() if value == secret)
        mark = self.mark(secret, next(known, variable_for(name or "secret")))
        pattern = f"({MARK}[^{MARK}]+{MARK})|{re.escape(secret)}"
        return re.sub(pattern, lambda match: match[1] or mark, text)


def _json_in(text: str) -> Any:
    """Gives the map or the list that the text spells, or None."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def has_marks(text: str) -> bool:
    return bool(MARK_PATTERN.search(text))


def mask_marks(marked: str) -> str:
    return MARK_PATTERN.sub(MASK, marked)


def mask_credentials(name: str, text: str) -> str:
    """Gives the value of `name` as it may be shown, judging by that value alone."""
    return mask_marks(Marker().in_text(name, text))


def escape_depth(mark: re.Match[str]) -> int:
    """How many strings of JSON or YAML enclose this mark. Each doubles its backslashes."""
    return len(mark["escapes"] or "").bit_length()


def restore_secrets(marked: str, values: Mapping[str, str]) -> str:
    """Puts each secret back. KeyError names a variable that `values` lacks."""

    def value(mark: re.Match[str]) -> str:
        text = values[mark["variable"]]
        for _ in range(escape_depth(mark)):
            text = json.dumps(text, ensure_ascii=False)[1:-1]
        return text

    return MARK_PATTERN.sub(value, marked)


def as_template(marked: str) -> str:
    """Gives what follows `!env` for this text: a variable's name, or text with ${NAME} in it."""
    if whole := MARK_PATTERN.fullmatch(marked):
        return whole["variable"]
    return MARK_PATTERN.sub(r"${\g<variable>}", marked.replace("${", "$${"))
