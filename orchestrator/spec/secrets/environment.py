"""Text that `!env` has read from the environment, which is secret whatever it looks like."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Self

_REFERENCE = re.compile(r"\$\$\{|\$\{([^{}]+)\}")

# These keys hold what is handed to a server, and orch can keep their values out of sight.
_HIDING_KEYS = {
    "env", "flags", "config", "worker_env", "setup", "wrapper", "command", "container_args",
    "aiperf_args", "description",
}  # fmt: skip
_MODEL_NAME = re.compile(r"(--)?served[-_]model[-_]name")


class FromEnv(str):
    """The filled-in text, which remembers how it was written."""

    template: str  # with ${NAME} for each variable
    values: dict[str, str]  # by variable

    @classmethod
    def read(cls, written: str, *, is_expression: bool = False) -> Self:
        """Reads one variable's name, or text with ${NAME} in it. KeyError names an unset one."""
        template = _template_of(written, is_expression)
        names = variables_in(written, is_expression=is_expression)
        values = {name: _value_of(name) for name in names}
        escape = _in_a_literal if is_expression else str
        text = cls(fill_template(template, lambda name: escape(values[name])))
        text.template, text.values = template, values
        return text


def variables_in(written: str, *, is_expression: bool) -> list[str]:
    """Return the names of the variables that a tagged value reads."""
    return [name for name in _REFERENCE.findall(_template_of(written, is_expression)) if name]


def _template_of(written: str, is_expression: bool) -> str:
    return written if "${" in written or is_expression else f"${{{written}}}"


def _value_of(name: str) -> str:
    return os.fsencode(os.environ[name]).decode(errors="replace")


def _in_a_literal(value: str) -> str:
    return re.sub(r"""(["'\\])""", r"\\\1", value)


def fill_template(template: str, value_of: Callable[[str], str]) -> str:
    """Replaces each ${NAME}. A template has $${ where the text itself has ${."""
    return _REFERENCE.sub(lambda match: value_of(match[1]) if match[1] else "${", template)


def can_hide(path: Sequence[str | int]) -> bool:
    """Whether orch can hide the value at this path of a topology, a suite or a cluster file.

    It cannot hide what results are filed under, or what it must tell SSH, SLURM or a container
    runtime: names, models, images, hosts, paths and sizes.
    """
    keys = [key for step in path for key in str(step).split(".")]
    return not _HIDING_KEYS.isdisjoint(keys) and not any(map(_MODEL_NAME.fullmatch, keys))


def describe_variables(values: Mapping[str, str]) -> str:
    return " and ".join(f"${name}" for name in values)
