"""A catalog lists the flags and variables that one version of a program has."""

import functools
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from orchestrator.spec.diagnostics import suggest
from orchestrator.spec.plan import Value
from orchestrator.spec.schema.validation import describe
from orchestrator.spec.schema.values import parse_count, version_key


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


# A problem is a message and its remedy.
Problem = tuple[str, str]

_SI_INT = re.compile(r"(-?\d{1,18}(?:\.\d+)?)(k|K|M|G|T|Ki|Mi|Gi|Ti)?", re.ASCII)


def read_int(word: str) -> int | None:
    """Returns the whole number that an engine reads from a word, which may have a suffix."""
    if not (match := _SI_INT.fullmatch(word.strip().lstrip("+").replace("_", ""))):
        return None
    number, suffix = match.groups("")
    if not suffix:
        return None if "." in number else int(number)
    power = "kMGT".index(suffix[0].replace("K", "k")) + 1
    return int(float(number) * (1024 if suffix.endswith(("i", "K")) else 1000) ** power)


def normalize_words(spec: FlagSpec | None, words: tuple[str, ...]) -> tuple[str, ...]:
    """Spells out `8k` and `1,2,4` where the program takes only plain whole numbers."""
    if not spec or spec.type != "int":
        return words
    if spec.values in "+*":
        words = tuple(part for word in words for part in re.findall(r"[^\s,]+", word))
    return tuple(
        str(number) if not word.isdigit() and (number := parse_count(word)) is not None else word
        for word in words
    )


def name_problem(name: str, catalog: Catalog, program: str) -> Problem | None:
    stem, *path = name.split(".")
    head = catalog.flags.get(stem)
    if path and head and head.type == "json":  # In vLLM, --flag.field sets one field of a map.
        return _field_problem(stem, {path[0].replace("-", "_"): None}, head)
    if (spec := catalog.flags.get(name)) is None:
        usable = [known for known, spec in catalog.flags.items() if spec.replaced_by is None]
        longer = sorted((known for known in usable if known.startswith(f"{name}-")), key=len)
        remedy = suggest(longer[0], longer[:1]) if longer else suggest(name, usable)
        return f"{program} has no --{name}", remedy or "Remove it, or check engine_version."
    if spec.replaced_by is not None:
        remedy = f"Use {' and '.join(spec.replaced_by)}." if spec.replaced_by else "Remove it."
        return f"--{name} was removed in {program}", remedy
    return None


def value_problem(name: str, value: Value, spec: FlagSpec) -> Problem | None:
    words = value if isinstance(value, tuple) else ()
    if spec.values == "0" and words:
        return f"--{name} takes no value", "Write true for the flag, or false for none, unquoted."
    if spec.values in "1+" and not words:
        return f"--{name} needs a value", 'Give one. For the word itself, write "true" in quotes.'
    if spec.values in "1?" and len(words) > 1:
        return f"--{name} takes one value, not {len(words)}", "Give one, in quotes if it is JSON."
    for word in words:
        if spec.choices and word not in spec.choices:
            remedy = suggest(word, spec.choices) or f"Use one of: {', '.join(spec.choices)}."
            return f"{describe(word)} is not a choice of --{name}", remedy
        if problem := _type_problem(word, spec.type):
            return f"--{name} {problem[0]}", problem[1]
    return _field_problem(name, json.loads(words[0]), spec) if spec.fields and words else None


def _field_problem(flag: str, given: object, spec: FlagSpec) -> Problem | None:
    for name, value in given.items() if spec.fields and isinstance(given, dict) else ():
        if name not in spec.fields:
            return f"--{flag} has no field {name}", suggest(name, spec.fields) or "Remove it."
        choices = spec.fields[name]
        if choices and isinstance(value, str) and value.lower() not in map(str.lower, choices):
            remedy = suggest(value, choices) or f"Use one of: {', '.join(choices)}."
            return f"{describe(value)} is not a choice of --{flag}'s {name}", remedy
    return None


def _type_problem(word: str, kind: str) -> Problem | None:
    number = read_int(word)
    if kind == "size" and re.fullmatch(r"auto|\d+[KMGT]|\d+(\.\d+)?[mgt]", word):
        return None
    if kind in ("si-int", "size") and number is not None and word.endswith("k"):
        binary = int(number * 1.024)
        return f"{word} could mean {number} or {binary}", "Write the number in full."
    has_bad_suffix = word[-1:].isalpha() and (kind != "si-int" or word.endswith("K"))
    if kind in ("int", "si-int", "size") and (number is None or has_bad_suffix):
        return f"takes a whole number, not {describe(word)}", "Write digits only, or tag it !expr."
    try:
        if kind == "float" and math.isnan(float(word)):
            raise ValueError
        if kind == "json":
            json.loads(word)
    except (ValueError, RecursionError):
        wanted = "a number, with a point for decimals" if kind == "float" else "a map, or JSON text"
        return f"cannot read {describe(word)}", f"Give {wanted}."
    return None
