"""A catalog lists the flags and variables that one version of a program has."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from orchestrator.spec.schema.values import version_key


@dataclass(frozen=True)
class FlagSpec:
    values: str = "1"  # This is how many words the flag takes, written as argparse's nargs.
    # An si-int is a whole number that may have a suffix, with 1k meaning 1000.
    # A size is vLLM's whole number with a suffix, where 1k is 1000 and 1K is 1024.
    type: Literal["text", "int", "si-int", "size", "float", "json"] = "text"
    choices: list[str] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)
    fields: dict[str, list[str]] = field(default_factory=dict)  # Each JSON field has its choices.
    replaced_by: list[str] | None = None  # This is set only if the flag was removed.


@dataclass(frozen=True, eq=False)  # Each is read once, so it can be the key of a cache.
class Catalog:
    version: str
    flags: dict[str, FlagSpec]
    variables: dict[str, str]  # Each name maps to bool, int, float, text or removed.

    @functools.cached_property
    def aliases(self) -> dict[str, str]:
        return {alias: name for name, spec in self.flags.items() for alias in spec.aliases}

    @functools.cached_property
    def spellings(self) -> dict[str, str]:
        return {flag: flag for flag in self.flags} | self.aliases

    def unabbreviated(self, name: str) -> str:
        """argparse takes the start of a flag's name for that flag, if no other starts so."""
        meant = {flag for spelling, flag in self.spellings.items() if spelling.startswith(name)}
        return meant.pop() if len(meant) == 1 else name


@functools.cache
def catalog_versions(folder: Path, program: str) -> list[str]:
    """Returns the versions that have a catalog, oldest first."""
    paths = folder.glob(f"{program}-[0-9]*.json")
    return sorted((path.stem.removeprefix(f"{program}-") for path in paths), key=version_key)


@functools.cache
def nearest_catalog(folder: Path, program: str, version: str) -> Catalog:
    def distance(known: str) -> list[int]:
        return [abs(a - b) for a, b in zip(version_key(known), version_key(version), strict=False)]

    nearest = min(catalog_versions(folder, program), key=distance)
    listed = json.loads((folder / f"{program}-{nearest}.json").read_bytes())
    flags = {name: FlagSpec(**spec) for name, spec in listed["flags"].items()}
    return Catalog(nearest, flags, listed.get("variables", {}))


@functools.cache
def all_catalogs(folder: Path, program: str) -> list[Catalog]:
    return [nearest_catalog(folder, program, known) for known in catalog_versions(folder, program)]
