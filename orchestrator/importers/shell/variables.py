"""A script's variables, and the values that only running it would give."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from orchestrator.spec.diagnostics import InputError, Origin

MAX_VALUE = 1 << 16  # characters
UNSET = "is not set in the script"

Items = Mapping[str, str]  # An array by its indexes. A plain variable has only "0".
# An unknown stands in a text as its number between two characters of private use. So it passes
# through quotes, splitting and `bash -c` as any word does.
_MARK = re.compile("\ue000([0-9]+)\ue001")


class Unknown(NamedTuple):
    text: str  # as the script has it
    why: str
    origin: Origin
    variable: str = ""  # that would settle it


class Unknowns:
    def __init__(self) -> None:
        self._numbers: dict[Unknown, int] = {}
        self._found: list[Unknown] = []

    def mark(self, unknown: Unknown) -> str:
        if unknown not in self._numbers:
            self._numbers[unknown] = len(self._found)
            self._found.append(unknown)
        return f"\ue000{self._numbers[unknown]}\ue001"

    def within(self, text: str) -> Iterator[Unknown]:
        return (self._found[int(number)] for number in _MARK.findall(text))

    def held_by(self, variable: str, text: str) -> str:
        """An unknown that has no variable yet gets the first one that holds it."""

        def named(found: re.Match[str]) -> str:
            unknown = self._found[int(found[1])]
            is_named = unknown.variable.isidentifier()
            return found[0] if is_named else self.mark(unknown._replace(variable=variable))

        return _MARK.sub(named, text)

    def shown(self, text: str) -> str:
        """Writes each as a placeholder, which `orch plan` refuses until it has been filled in."""

        def placeholder(found: re.Match[str]) -> str:
            name = self._found[int(found[1])].variable
            return f"${{{name if name.isidentifier() else 'UNRESOLVED'}}}"

        return _MARK.sub(placeholder, text)


def is_known(*texts: str) -> bool:
    return not any("\ue000" in text for text in texts)


def is_only_unknown(text: str) -> bool:
    return bool(text) and not _MARK.sub("", text)


def as_array(values: Sequence[str], first: int = 0) -> Items:
    return {str(index): value for index, value in enumerate(values, first)}


class Variables:
    """Those that are `given` keep their values, though the script may add to them."""

    def __init__(self, unknowns: Unknowns, given: Mapping[str, str]) -> None:
        self.unknowns, self._given = unknowns, given
        self.values: dict[str, Items] = {name: {"0": text} for name, text in given.items()}
        self.values["@"] = {name: given[name] for name in sorted(given) if name.isdecimal()}
        self.exported: set[str] = set()
        self.exports_all = False
        self._longest = 0
        self.were_read: set[str] = set()
        self.defaults: dict[str, str] = {}  # that were taken for variables from outside

    def get(self, name: str) -> Items | None:
        arguments = self.values["@"]
        self.were_read.add(name)
        if name.isdecimal() and name in arguments:
            return {"0": arguments[name]}
        if name in ("#", "*"):
            return {"0": str(len(arguments))} if name == "#" else arguments
        return None if name.isdecimal() else self.values.get(name)

    def set(self, name: str, items: Items, origin: Origin, *, extends: bool = False) -> None:
        if sum(map(len, items.values())) + len(items) > MAX_VALUE:
            message = f"{name} passes the limit of {MAX_VALUE} characters"
            raise InputError.of("input-too-large", message, "Import a copy without it.", origin)
        self._longest = max(self._longest, len(items))
        if self.exports_all:
            self.exported.add(name)
        if extends or name not in self._given:
            self.values[name] = {k: self.unknowns.held_by(name, v) for k, v in items.items()}

    @property
    def size(self) -> int:
        """About how many values a statement may have to copy."""
        return len(self.values) + self._longest

    @property
    def environment(self) -> dict[str, str]:
        return {k: v["0"] for k, v in self.values.items() if k in self.exported and "0" in v}

    def merge(self, outcomes: Sequence[dict[str, Items]], doubt: Unknown) -> None:
        """After branches of which any may run, a variable keeps only the words that all gave it."""
        mark, self.values = self.unknowns.mark(doubt), {}
        for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
            first, *others = each = [outcome.get(name, {}) for outcome in outcomes]
            if name == "@" or all(other == first for other in others):
                self.values[name] = first
            elif any(items.keys() - {"0"} for items in each):
                shared = _shared_start([list(items.values()) for items in each])
                self.set(name, as_array([*shared, mark]), doubt.origin, extends=True)
            else:
                shared = _shared_start([items.get("0", "").split() for items in each])
                self.set(name, {"0": " ".join([*shared, mark])}, doubt.origin, extends=True)


def _shared_start(lists: Sequence[Sequence[str]]) -> list[str]:
    columns = zip(*lists, strict=False)
    return [words[0] for words in itertools.takewhile(lambda x: len(set(x)) == 1, columns)]
