"""The parts of a command that an adapter gives to the compiler."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.spec.plan import Value

Flags = dict[str, Value]


@dataclass(frozen=True)
class PortBlock:
    """The engine derives these ports from one number, so they must be reserved together."""

    first_choice: int
    offsets: Mapping[str, int]


@dataclass(frozen=True)
class Wiring:
    """This part of a command depends on where the process was placed."""

    program: tuple[str, ...]
    flags: Flags  # The topology may override these flags.
    env: dict[str, str] = field(default_factory=dict)
    final: Flags = field(default_factory=dict)  # These flags override the topology's.
    trailing: tuple[str, ...] = ()  # These words follow the flags, exactly as they are given.
    wrapper: tuple[str, ...] = ()  # These words start the program.
    files: dict[str, str] = field(default_factory=dict)
    folders: tuple[str, ...] = ()
    joins_values: bool = False  # The program takes a value only as --flag=value.
