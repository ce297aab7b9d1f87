"""A setting: a flag, a variable, a limit or a config key, and how it got its value."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from orchestrator.spec.diagnostics import Origin

Kind = Literal["flag", "env", "limit", "config"]

# A flag is True or a tuple of words, a variable is text, a limit is a number, and a key of a config
# file is JSON text. None is "not set".
Value = bool | int | str | tuple[str, ...] | None


# The origin of the settings that orch adds to turn an engine's metrics on.
OBSERVE = Origin("orch, for observe")


class Key(NamedTuple):
    """Identifies a setting. A flag's name has no leading dashes."""

    kind: Kind
    name: str

    def __str__(self) -> str:
        return f"--{self.name}" if self.kind == "flag" else self.name


@dataclass(frozen=True)
class Overridden:
    """An earlier value of a setting, which a later assignment replaced."""

    written: str
    origin: Origin


@dataclass(frozen=True)
class Setting:
    """The final value of one flag, variable, limit or config key, and where it came from."""

    key: Key
    value: Value
    origin: Origin
    formula: str = ""  # the expression that computed the value, if one did
    worked: str = ""  # the formula with its inputs filled in
    limit: str = ""  # the limit whose value this flag or variable carries
    follows_concurrency: bool = False  # whether the value is derived from the sweep's concurrency
    overrode: tuple[Overridden, ...] = ()  # latest first
    is_from_file: bool = False  # True if the engine reads it from a --config file, not from argv


def show_value(value: Value) -> str:
    """Return a setting's value as text for users, such as "on", "not set" or "1 to 512"."""
    if value is None or value is True:
        return "on" if value else "not set"
    if not isinstance(value, tuple):
        return str(value)
    counts_up = len(value) > 4 and value == tuple(map(str, range(1, len(value) + 1)))
    return f"1 to {len(value)}" if counts_up else " ".join(value)


def config_in(settings: Iterable[Setting]) -> dict[str, Any]:
    """Return the content of the config file that these settings describe."""
    return {
        setting.key.name: json.loads(str(setting.value))
        for setting in settings
        if setting.key.kind == "config" and setting.value is not None
    }
