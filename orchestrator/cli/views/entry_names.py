"""Shortens the names of a suite's entries for tables. Folders and JSON keep the full names."""

from collections.abc import Iterable

from orchestrator.cli.terminal.output import print_wrapped

_LONGEST_NAME = 32


class EntryNames:
    """Maps each entry's name to a short one, if some name is too long for a table's column.

    A name such as "decode.flags.page-size=16/decode.mtp=1" has a part for each axis of a matrix.
    Its short form is "16/1", and a legend names the axes once.
    """

    def __init__(self, names: Iterable[str]) -> None:
        parts = {name: name.split("/") for name in names}
        self._short: dict[str, str] = {}
        self._legend = ""
        if len(parts) < 2 or max(map(len, parts)) <= _LONGEST_NAME:
            return
        axes_by_name = {name: list(map(_axis_of, parts[name])) for name in parts}
        axes = max(axes_by_name.values(), key=len)
        # A variant may have axes of its own. Its values would be unclear without their keys.
        short = {
            name: "/".join(part.rpartition("=")[2] for part in parts[name])
            for name in parts
            if axes_by_name[name] == axes
        }
        distinct = {short.get(name, name) for name in parts}
        if len(distinct) == len(parts) and any(short[name] != name for name in short):
            self._short = short
            self._legend = f"Entries are named by their values of: {' / '.join(axes)}"

    def __getitem__(self, name: str) -> str:
        return self._short.get(name, name)

    def print_legend(self) -> None:
        """Print what the parts of a short name mean, if any name was shortened."""
        if self._legend:
            print_wrapped(self._legend, "dim")


def _axis_of(part: str) -> str:
    return part.partition("=")[0] if "=" in part else "variant"
