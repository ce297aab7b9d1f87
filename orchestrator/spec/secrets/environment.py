"""Text that the YAML tag `!env` read from the environment. All such text is treated as secret."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Self

_REFERENCE = re.compile(r"\$\$\{|\$\{([^{}]+)\}")

# orch only passes the values of these keys on to a server, so it never has to show them.
_HIDEABLE_KEYS = {
    "env", "flags", "config", "worker_env", "setup", "wrapper", "command", "container_args",
    "aiperf_args", "description",
}  # fmt: skip
_SERVED_MODEL_NAME = re.compile(r"(--)?served[-_]model[-_]name")


class FromEnv(str):
    """A string that was filled in from environment variables, and remembers which ones."""

    template: str  # The text as it was written, with ${NAME} for each variable.
    values: dict[str, str]  # The value of each variable.

    @classmethod
    def read(cls, written: str, *, is_expression: bool = False) -> Self:
        """Fill in `written` from the environment, and raise KeyError for a variable that is unset.

        `written` is one variable's name, or text with ${NAME} references. In an expression, the
        values are escaped so that they can stand inside a string literal.
        """
        template = _as_template(written, is_expression)
        names = variables_in(written, is_expression=is_expression)
        values = {name: _read_variable(name) for name in names}
        escape = _escape_for_literal if is_expression else str
        text = cls(fill_template(template, lambda name: escape(values[name])))
        text.template = template
        text.values = values
        return text


def variables_in(written: str, *, is_expression: bool) -> list[str]:
    """Return the names of the environment variables that the text after an `!env` tag reads."""
    return [name for name in _REFERENCE.findall(_as_template(written, is_expression)) if name]


def _as_template(written: str, is_expression: bool) -> str:
    """Turn a bare variable name into "${NAME}". Any other text is a template already."""
    return written if "${" in written or is_expression else f"${{{written}}}"


def _read_variable(name: str) -> str:
    """Return an environment variable's value, with any bytes that are not UTF-8 replaced."""
    return os.fsencode(os.environ[name]).decode(errors="replace")


def _escape_for_literal(value: str) -> str:
    return re.sub(r"""(["'\\])""", r"\\\1", value)


def fill_template(template: str, value_of: Callable[[str], str]) -> str:
    """Replace each ${NAME} in the template with `value_of(NAME)`, and each $${ with a plain ${."""
    return _REFERENCE.sub(lambda match: value_of(match[1]) if match[1] else "${", template)


def can_hide(path: Sequence[str | int]) -> bool:
    """Return whether orch can keep the value at this key of a topology or cluster file secret.

    orch cannot hide the values that results are filed under, or that it must tell SSH, SLURM or a
    container runtime: names, models, images, hosts, paths and sizes.
    """
    keys = [key for step in path for key in str(step).split(".")]
    return not _HIDEABLE_KEYS.isdisjoint(keys) and not any(map(_SERVED_MODEL_NAME.fullmatch, keys))


def describe_variables(values: Mapping[str, str]) -> str:
    """Name the variables for a message, as in "$USER and $TOKEN", without their values."""
    return " and ".join(f"${name}" for name in values)
