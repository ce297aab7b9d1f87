"""Lets several commands share a group of options, which Typer has no way to declare."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the fields of each dataclass parameter, and the command gets the dataclass."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in own if dataclasses.is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def call(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{f.name: given.pop(f.name) for f in dataclasses.fields(group)})
        command(**given)

    flat = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for p in own
        for parameter in (
            inspect.signature(p.annotation).parameters.values() if p.name in groups else [p]
        )
    ]
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call
