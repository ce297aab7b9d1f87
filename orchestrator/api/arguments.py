"""Turns the arguments that several API functions share into the inputs of a topology."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.loading.cluster import find_cluster_file
from orchestrator.spec.loading.host_files import read_host_file
from orchestrator.spec.loading.inputs import Inputs
from orchestrator.spec.loading.overrides import Override
from orchestrator.spec.schema.validation import BadValueError
from orchestrator.spec.schema.values import parse_duration

if TYPE_CHECKING:
    from orchestrator.progress.events import Event

AnyPath = str | os.PathLike[str]
OnEvent = Callable[["Event"], None]
# Dotted keys with their values. The command line passes overrides that it has parsed.
KeyChanges = Mapping[str, object] | Sequence[Override]


class InputKeywords(TypedDict, total=False):
    """The keyword arguments with which API functions change a topology and choose its cluster."""

    set: KeyChanges
    entry: str | None
    cluster: AnyPath | None
    hosts: AnyPath | Sequence[str] | None
    transport: str | None


def overrides(changes: KeyChanges, section: str = "", /, **keys: object) -> list[Override]:
    """Turn a dict such as {"decode.workers": 2}, and keyword arguments, into topology overrides.

    Each of `keys` names a key in `section` of the topology, such as "sweep". These come after
    `changes`, and so beat them.
    """
    if isinstance(changes, Mapping):
        changes = [Override.of(key, value) for key, value in changes.items()]
    elif not all(isinstance(change, Override) for change in changes):
        raise TypeError('set takes a dict of dotted keys, such as {"decode.workers": 2}')
    if isinstance(keys.get("canary"), bool):
        keys["canary"] = {"enabled": keys["canary"]}
    return [*changes, *(Override.of(f"{section}.{key}", value) for key, value in keys.items())]


def inputs_from(
    topology: AnyPath | None,
    *,
    set: KeyChanges = (),
    entry: str | None = None,
    cluster: AnyPath | None = None,
    hosts: AnyPath | Sequence[str] | None = None,
    transport: str | None = None,
) -> Inputs:
    """Collect a topology, the changes to it and its cluster. The topology is not yet read."""
    return Inputs(
        os.fspath(topology or ""),
        [override.node for override in overrides(set)],
        entry,
        find_cluster_file(as_path(cluster)),
        _host_list(hosts),
        transport,
    )


def _host_list(hosts: AnyPath | Sequence[str] | None) -> str | None:
    """Return the `hosts` argument as one comma-separated text.

    A host file is read at once, so that a job or a resumed run has the hosts themselves.
    """
    if isinstance(hosts, str | os.PathLike):
        text = os.path.expanduser(hosts)
        is_file = "/" in text or text.endswith(".txt") or os.path.isfile(text)
        return ",".join(read_host_file(text)) if is_file else text
    return None if hosts is None else ",".join(hosts)


def as_path(path: AnyPath | None) -> Path | None:
    return None if path is None else Path(path)


def seconds_in(duration: float | str | None, option: str) -> float | None:
    """Convert a duration such as "4h" to seconds. An error names `option` as its source."""
    try:
        return None if duration is None else parse_duration(duration)
    except BadValueError as error:
        raise InputError.of("bad-value", str(error), error.remedy, Origin(option)) from None
