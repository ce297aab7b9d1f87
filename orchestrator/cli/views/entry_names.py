"""Shortens the names of a suite's entries for tables. Folders and JSON keep the full names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from orchestrator.cli.terminal.output import print_wrapped

if TYPE_CHECKING:
    from orchestrator.results.runs import Results

_LONGEST_NAME = 32


class EntryNames:
    """Short names for the configurations of a suite, used if some name is too long for a table.

    A name such as "decode.flags.page-size=16/decode.mtp=1" has a part for each setting that the
    suite varies. Its short form is "[16/1]", and a legend names the settings once. A part that is
    the same in every name is left out.
    """

    def __init__(self, names: Iterable[str]) -> None:
        parts = {name: name.split("/") for name in names}
        self._short: dict[str, str] = {}
        self._legend = ""
        if len(parts) < 2 or max(map(len, parts)) <= _LONGEST_NAME:
            return
        common = set.intersection(*map(set, parts.values()))
        own = {name: [part for part in parts[name] if part not in common] for name in parts}
        axes_by_name = {name: list(map(_axis_of, own[name])) for name in own}
        axes = max(axes_by_name.values(), key=len)
        # A variant may have axes of its own. Its values would be unclear without their keys.
        short = {
            name: "/".join(part.rpartition("=")[2] for part in own[name])
            for name in own
            if axes_by_name[name] == axes
        }
        distinct = {short.get(name, name) for name in parts}
        if len(distinct) == len(parts) and any(short[name] != name for name in short):
            self._short = {name: f"[{values}]" for name, values in short.items()}
            self._legend = f"A name in brackets is an entry's [{' / '.join(axes)}]"

    @classmethod
    def of(cls, results: Results) -> EntryNames:
        """Return the short names of all the entries of a suite or a search."""
        # A run's own name is only the end of a very long entry's name.
        full = {
            run.name: run.entry if run.entry.endswith(run.name) else run.name
            for run in results.runs
        }
        names = cls([*full.values(), *results.failures])
        names._short |= {name: names[entry] for name, entry in full.items()}
        return names

    def __getitem__(self, name: str) -> str:
        return self._short.get(name, name)

    def shorten_in(self, text: str) -> str:
        """Return the text with each entry's name replaced by its short name."""
        return re.sub(r"[^\s,:]*[^\s,:.]", lambda word: self[word[0]], text)

    def print_legend(self) -> None:
        """Print what the parts of a short name mean, if any name was shortened."""
        if self._legend:
            print_wrapped(self._legend, "dim")


def _axis_of(part: str) -> str:
    return part.partition("=")[0] if "=" in part else "name"
