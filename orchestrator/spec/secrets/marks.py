"""Replaces each secret with a mark: a placeholder that names an environment variable.

Everything that orch shows or stores is made from marked text. A mark becomes <secret> for a reader,
`!env NAME` in a topology, and "$NAME" in a script. Inside JSON a mark is escaped like any other
text, and its backslashes tell how often the secret must be escaped when it is put back.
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

# JSON spells the control character MARK as \u0001, and YAML spells it as \x01.
MARK_PATTERN = re.compile(
    rf"(?P<edge>{MARK}|(?P<escapes>\\+)(?:u0001|x01))(?P<variable>[^\s\\{MARK}]+)(?P=edge)"
)
_ASSIGNMENT_WORD = re.compile(
    r"(?P<head>(?:--?[\w-]+=)?(?P<name>[A-Za-z_][\w.-]*)=)(?P<value>.+)", re.DOTALL
)


@dataclass(frozen=True)
class EnvValue:
    """Text that `!env` filled in from the environment, in a form that can be stored as JSON."""

    text: str  # The text with the variables' values in it.
    template: str  # The text with ${NAME} for each variable.
    values: dict[str, str]  # The value of each variable.

    @classmethod
    def of(cls, text: FromEnv) -> Self:
        return cls(str(text), text.template, text.values)


@dataclass(frozen=True)
class EnvSetting:
    """A record of which flag, variable or script of a plan holds text that came from `!env`."""

    owner: str  # The role or service that has the setting, or empty if any may have it.
    name: str  # The setting's name, such as --api-key, HF_TOKEN or setup.
    value: EnvValue
    # The text is the setting's whole final value, though an engine's adapter may have respelt it.
    is_whole: bool = False


class Marker:
    """Replaces secrets with marks (placeholders that name a variable), and collects the secrets.

    `taken` holds variables that already have a value, and so cannot stand for another secret.
    `copied` holds secrets that were found elsewhere. They are marked wherever their text appears.

    In the methods, `name` is the flag, variable or key that holds the value, and `from_env` is the
    text that `!env` supplied for that value.
    """

    def __init__(self, taken: Mapping[str, str] | None = None, copied: Iterable[str] = ()) -> None:
        self._taken = dict(taken or {})
        self._copied = sorted(copied, key=len, reverse=True)
        self.secrets: dict[str, str] = {}  # Every secret that was marked, by its variable.
        self.credentials: set[str] = set()  # The secrets that were recognised by how they look.

    def mark(self, secret: str, wanted: str) -> str:
        """Assign a variable to the secret, and return the placeholder that names the variable.

        The variable is `wanted`, with a number appended if that name already has another value.
        """
        variable = wanted
        numbers = itertools.count(2)
        while self._taken.setdefault(variable, secret) != secret:
            variable = f"{wanted}_{next(numbers)}"
        self.secrets[variable] = secret
        return f"{MARK}{variable}{MARK}"

    def in_text(
        self, name: str, text: str, from_env: Sequence[EnvValue] = (), *, is_nested: bool = False
    ) -> str:
        """Return `text`, the value of the setting `name`, with a placeholder for each secret.

        The secrets are the values in `from_env`, and anything that looks like a credential.
        """
        for value in [EnvValue.of(text)] if isinstance(text, FromEnv) else from_env:
            if value.text == text:
                return self._mark_credentials(name, self.in_template(value), is_nested)
        data = _parse_json_container(text)
        if data is not None:
            marked = self.in_data(name, data, from_env)
            return text if marked == data else json.dumps(marked, ensure_ascii=False)
        # A value from `!env` may be only one line of a script, or one part of an expression.
        for value in from_env:
            if piece := value.text.strip():
                pattern = rf"(?<![\w{MARK}]){re.escape(piece)}(?![\w{MARK}])"
                text = self.in_template(value).strip().join(re.split(pattern, text))
        return self._mark_credentials(name, text, is_nested)

    def in_template(self, value: EnvValue) -> str:
        """Return the text of an `!env` value, with a placeholder for each variable that it read."""
        return fill_template(value.template, lambda name: self.mark(value.values[name], name))

    def in_data(
        self, name: str, data: Any, from_env: Sequence[EnvValue] = (), *, is_nested: bool = False
    ) -> Any:
        """Return a copy of nested maps and lists, with a placeholder for each secret in them.

        Each value is judged by the nearest key above it, or by `name` if it has no key.
        """
        if isinstance(data, dict):
            # Every value under a plural name such as api_keys is secret, whatever its own key is.
            holds_secrets = is_secret_name(name, is_sure=True) and name.lower().endswith("s")
            marked = {}
            for key, child in data.items():
                marked_key = self._mark_credentials("", key, is_nested=True)
                child_name = f"{key}_secret" if holds_secrets else key
                marked[marked_key] = self.in_data(child_name, child, from_env, is_nested=True)
            return marked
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
        """Return the words of a command line, with a placeholder for each secret in them.

        Each word is judged by the flag before it, or by `name` if it follows no flag.
        `from_env(flag)` returns the values that `!env` supplied for that flag.
        """
        marked = []
        flag = name
        for word in words:
            if word.isdecimal() and not (from_env(flag) or is_secret_name(flag or name)):
                # This shortcut saves time, because most words of a launch are batch sizes.
                marked.append(self.in_text(flag, word) if isinstance(word, FromEnv) else word)
            elif _is_option(word) and not _is_from_env(word, from_env(flag)):
                option, equals, value = word.partition("=")
                flag = option.lstrip("-")
                if equals:
                    value = self._mark_word(flag, value, from_env(flag))
                    flag = name
                marked.append(option + equals + value)
            else:
                marked.append(self._mark_word(flag or name, word, from_env(flag)))
        return tuple(marked)

    def _mark_word(self, flag: str, word: str, from_env: Sequence[EnvValue]) -> str:
        """Replace the secrets in one word of a command line, which is a value of `flag`.

        In a word such as PASSWORD=a b, all that follows the equals sign is the secret. No shell
        reads the word, so the value does not end at a space or a quote.
        """
        match = _ASSIGNMENT_WORD.fullmatch(word)
        if (
            match
            and is_secret_name(match["name"])
            and not is_secret_name(flag)
            and not _is_from_env(word, from_env)
        ):
            return match["head"] + self.in_text(match["name"], match["value"], from_env)
        return self.in_text(flag, word, from_env)

    def _mark_credentials(self, name: str, text: str, is_nested: bool) -> str:
        """Put placeholders in `text` for apparent credentials and for secrets found elsewhere."""
        marked = ""
        position = 0
        for start, end, kind in find_credentials(name, text, is_nested):
            secret = text[start:end]
            self.credentials.add(secret)
            label = "_".join(filter(None, (name, kind))) or "secret"
            variable = _variable_holding(secret, self.secrets) or variable_for(label)
            marked += text[position:start] + self.mark(secret, variable)
            position = end
        marked += text[position:]
        for secret in self._copied:
            if secret in marked:
                marked = self._mark_copies(name, marked, secret)
        return marked

    def _mark_copies(self, name: str, text: str, secret: str) -> str:
        """Replace each occurrence of `secret` in `text`, except inside existing placeholders."""
        variable = _variable_holding(secret, self._taken) or variable_for(name or "secret")
        mark = self.mark(secret, variable)
        pattern = f"({MARK}[^{MARK}]+{MARK})|{re.escape(secret)}"
        return re.sub(pattern, lambda match: match[1] or mark, text)


def _is_option(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word)) and " " not in word.partition("=")[0]


def _is_from_env(word: str, from_env: Sequence[EnvValue]) -> bool:
    return isinstance(word, FromEnv) or any(word == value.text for value in from_env)


def _variable_holding(secret: str, variables: Mapping[str, str]) -> str | None:
    return next((name for name, value in variables.items() if value == secret), None)


def _parse_json_container(text: str) -> Any:
    """Parse `text` as a JSON object or array. Return None if it is anything else."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def has_marks(text: str) -> bool:
    """Return whether `text` has a placeholder for a secret in it."""
    return bool(MARK_PATTERN.search(text))


def mask_marks(marked: str) -> str:
    """Replace each secret's placeholder with "<secret>", for showing to a reader."""
    return MARK_PATTERN.sub(MASK, marked)


def mask_credentials(name: str, text: str) -> str:
    """Return `text`, the value of the setting `name`, with "<secret>" in place of each secret.

    Only this one value is examined, so a copy of a secret from another setting may be missed.
    """
    return mask_marks(Marker().in_text(name, text))


def escape_depth(mark: re.Match[str]) -> int:
    """Return how many JSON or YAML strings enclose a secret's placeholder.

    Each enclosing string doubles the backslashes with which the placeholder is escaped.
    """
    return len(mark["escapes"] or "").bit_length()


def restore_secrets(marked: str, values: Mapping[str, str]) -> str:
    """Replace each placeholder with its variable's value. Raise KeyError if `values` lacks one."""

    def secret_for(mark: re.Match[str]) -> str:
        text = values[mark["variable"]]
        for _ in range(escape_depth(mark)):
            text = json.dumps(text, ensure_ascii=False)[1:-1]
        return text

    return MARK_PATTERN.sub(secret_for, marked)


def as_template(marked: str) -> str:
    """Turn text with placeholders for secrets into the text to write after an `!env` tag.

    The result is a variable's name if the whole text is one secret. Otherwise it is the text with
    ${NAME} for each secret.
    """
    if match := MARK_PATTERN.fullmatch(marked):
        return match["variable"]
    return MARK_PATTERN.sub(r"${\g<variable>}", marked.replace("${", "$${"))
