"""A flag, variable or limit, together with how it got its value."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from orchestrator.spec.diagnostics import Origin

Kind = Literal["flag", "env", "limit", "config"]

# A flag is True or a tuple of words, a variable is text, a limit is a number, and a key of a config
# file is JSON text. None is "not set".
Value = bool | int | str | tuple[str, ...] | None


OBSERVE = Origin("orch, for observe")  # of the settings that turn an engine's metrics on


class Key(NamedTuple):
    kind: Kind
    name: str

    def __str__(self) -> str:
        return f"--{self.name}" if self.kind == "flag" else self.name


@dataclass(frozen=True)
class Overridden:
    written: str
    origin: Origin


@dataclass(frozen=True)
class Setting:
    key: Key
    value: Value
    origin: Origin
    formula: str = ""
    worked: str = ""  # the formula with its inputs filled in
    limit: str = ""  # the limit whose value this flag or variable carries
    follows_concurrency: bool = False
    overrode: tuple[Overridden, ...] = ()  # latest first
    is_from_file: bool = False  # the engine reads it through --config, so it is in no command


def show_value(value: Value) -> str:
    if value is None or value is True:
        return "on" if value else "not set"
    if not isinstance(value, tuple):
        return str(value)
    counts_up = len(value) > 4 and value == tuple(map(str, range(1, len(value) + 1)))
    return f"1 to {len(value)}" if counts_up else " ".join(value)


def config_in(settings: Iterable[Setting]) -> dict[str, Any]:
    found = (s for s in settings if s.key.kind == "config" and s.value is not None)
    return {setting.key.name: json.loads(str(setting.value)) for setting in found}
