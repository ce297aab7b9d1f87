"""Catalogs of a program's flags and variables, and checks of a user's flags against them.

A catalog is a file named PROGRAM-VERSION.json, which `scripts/catalogs/update` generates from the
program's own argument parser. The checks refuse what that parser would refuse.
"""

import functools
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from orchestrator.spec.diagnostics import suggest
from orchestrator.spec.plan import Value
from orchestrator.spec.schema.validation import describe
from orchestrator.spec.schema.values import parse_count, version_key

_NUMBER_WITH_SUFFIX = re.compile(r"(-?\d{1,18}(?:\.\d+)?)(k|K|M|G|T|Ki|Mi|Gi|Ti)?", re.ASCII)


@dataclass(frozen=True)
class FlagSpec:
    """What a program's argument parser accepts as the value of one flag."""

    values: str = "1"  # How many words the flag takes, written as argparse's nargs.
    # An si-int is a whole number that may have a suffix, with 1k meaning 1000.
    # A size is vLLM's whole number with a suffix, where 1k is 1000 and 1K is 1024.
    type: Literal["text", "int", "si-int", "size", "float", "json"] = "text"
    choices: list[str] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)
    fields: dict[str, list[str]] = field(default_factory=dict)  # A JSON flag's fields and choices.
    replaced_by: list[str] | None = None  # What to use instead. None if the flag was not removed.


# Each catalog is read once, so comparing by identity lets it be the key of a cache.
@dataclass(frozen=True, eq=False)
class Catalog:
    """The flags and environment variables that one version of a program has."""

    version: str
    flags: dict[str, FlagSpec]
    variables: dict[str, str]  # Each variable's type: bool, int, float, text or removed.

    @functools.cached_property
    def aliases(self) -> dict[str, str]:
        """A map from each alias to the main name of its flag."""
        return {alias: name for name, spec in self.flags.items() for alias in spec.aliases}

    @functools.cached_property
    def spellings(self) -> dict[str, str]:
        """A map from every accepted name, main or alias, to the main name of its flag."""
        return {flag: flag for flag in self.flags} | self.aliases

    def expand_abbreviation(self, name: str) -> str:
        """Return the only flag that starts with `name`, as argparse would, or else `name`."""
        flags = {flag for spelling, flag in self.spellings.items() if spelling.startswith(name)}
        return flags.pop() if len(flags) == 1 else name


@functools.cache
def catalog_versions(folder: Path, program: str) -> list[str]:
    """Return the versions of the program that have a catalog in the folder, oldest first."""
    paths = folder.glob(f"{program}-[0-9]*.json")
    return sorted((path.stem.removeprefix(f"{program}-") for path in paths), key=version_key)


@functools.cache
def nearest_catalog(folder: Path, program: str, version: str) -> Catalog:
    """Load the program's catalog whose version is closest to `version`, be it older or newer."""

    def distance(candidate: str) -> list[int]:
        pairs = zip(version_key(candidate), version_key(version), strict=False)
        return [abs(number - wanted) for number, wanted in pairs]

    nearest = min(catalog_versions(folder, program), key=distance)
    document = json.loads((folder / f"{program}-{nearest}.json").read_bytes())
    flags = {name: FlagSpec(**spec) for name, spec in document["flags"].items()}
    return Catalog(nearest, flags, document.get("variables", {}))


@functools.cache
def all_catalogs(folder: Path, program: str) -> list[Catalog]:
    """Load the catalog of every known version of the program, oldest first."""
    versions = catalog_versions(folder, program)
    return [nearest_catalog(folder, program, version) for version in versions]


def read_int(word: str) -> int | None:
    """Parse a whole number as the engines do, or return None if the word is not one.

    The suffixes k, M, G and T are powers of 1000. K, Ki, Mi, Gi and Ti are powers of 1024.
    """
    match = _NUMBER_WITH_SUFFIX.fullmatch(word.strip().lstrip("+").replace("_", ""))
    if not match:
        return None
    number, suffix = match.groups("")
    if not suffix:
        return None if "." in number else int(number)
    base = 1024 if suffix.endswith(("i", "K")) else 1000
    power = "KMGT".index(suffix[0].upper()) + 1
    return int(float(number) * base**power)


def normalize_words(spec: FlagSpec | None, words: tuple[str, ...]) -> tuple[str, ...]:
    """Rewrite values such as `8k` and `1,2,4` as plain numbers, if the flag takes only those."""
    if not spec or spec.type != "int":
        return words
    if spec.values in "+*":
        words = tuple(part for word in words for part in re.findall(r"[^\s,]+", word))
    return tuple(map(_as_plain_number, words))


def _as_plain_number(word: str) -> str:
    number = None if word.isdigit() else parse_count(word)
    return word if number is None else str(number)


class Problem(NamedTuple):
    """What is wrong with a flag or a variable, and what the user can do about it."""

    message: str
    remedy: str


def name_problem(name: str, catalog: Catalog, program: str) -> Problem | None:
    """Return a problem if the program's catalog of flags lacks `name` or marks it as removed."""
    flag, *field_path = name.split(".")
    json_spec = catalog.flags.get(flag)
    if field_path and json_spec and json_spec.type == "json":
        # In vLLM, --flag.field sets one field of a JSON flag.
        return _field_problem(flag, {field_path[0].replace("-", "_"): None}, json_spec)
    spec = catalog.flags.get(name)
    if spec is None:
        remedy = _suggest_flag(name, catalog) or "Remove it, or check engine_version."
        return Problem(f"{program} has no --{name}", remedy)
    if spec.replaced_by is not None:
        remedy = f"Use {' and '.join(spec.replaced_by)}." if spec.replaced_by else "Remove it."
        return Problem(f"--{name} was removed in {program}", remedy)
    return None


def _suggest_flag(name: str, catalog: Catalog) -> str:
    """Return a hint that names the shortest flag that extends `name`, or else a similar flag."""
    usable = [flag for flag, spec in catalog.flags.items() if spec.replaced_by is None]
    extensions = [flag for flag in usable if flag.startswith(f"{name}-")]
    if not extensions:
        return suggest(name, usable)
    shortest = min(extensions, key=len)
    return suggest(shortest, [shortest])


def value_problem(name: str, value: Value, spec: FlagSpec) -> Problem | None:
    """Return why the program's parser would refuse this value of a flag, or None if it is valid."""
    words = value if isinstance(value, tuple) else ()
    if spec.values == "0" and words:
        remedy = "Write true to pass the flag or false to leave it out, without quotes."
        return Problem(f"--{name} takes no value", remedy)
    if spec.values in "1+" and not words:
        remedy = 'Give a value. If the value is the word true, write "true" in quotes.'
        return Problem(f"--{name} needs a value", remedy)
    if spec.values in "1?" and len(words) > 1:
        remedy = "Give a single value. If the value is JSON, put it in quotes."
        return Problem(f"--{name} takes one value, not {len(words)}", remedy)
    for word in words:
        if spec.choices and word not in spec.choices:
            return _not_a_choice(word, f"--{name}", spec.choices)
        if problem := _type_problem(word, spec.type):
            return Problem(f"--{name} {problem.message}", problem.remedy)
    if spec.fields and words:
        return _field_problem(name, json.loads(words[0]), spec)
    return None


def _field_problem(flag: str, content: object, spec: FlagSpec) -> Problem | None:
    """Return the first unknown field or invalid choice in the content of a JSON flag, or None."""
    if not (spec.fields and isinstance(content, dict)):
        return None
    for name, value in content.items():
        if name not in spec.fields:
            remedy = suggest(name, spec.fields) or "Remove it."
            return Problem(f"--{flag} has no field {name}", remedy)
        choices = spec.fields[name]
        if choices and isinstance(value, str) and value.lower() not in map(str.lower, choices):
            return _not_a_choice(value, f"--{flag}'s {name}", choices)
    return None


def _not_a_choice(value: str, setting: str, choices: Iterable[str]) -> Problem:
    remedy = suggest(value, choices) or f"Use one of: {', '.join(choices)}."
    return Problem(f"{describe(value)} is not a choice of {setting}", remedy)


def _type_problem(word: str, flag_type: str) -> Problem | None:
    if flag_type in ("int", "si-int", "size"):
        return _whole_number_problem(word, flag_type)
    if flag_type == "float" and not _is_float(word):
        return Problem(f"cannot read {describe(word)}", "Give a number, with a point for decimals.")
    if flag_type == "json" and not _is_json(word):
        return Problem(f"cannot read {describe(word)}", "Give a map, or JSON text.")
    return None


def _whole_number_problem(word: str, flag_type: str) -> Problem | None:
    if flag_type == "size" and re.fullmatch(r"auto|\d+[KMGT]|\d+(\.\d+)?[mgt]", word):
        return None
    number = read_int(word)
    if flag_type != "int" and number is not None and word.endswith("k"):
        # The engine reads 8k as 8000, and its user has often meant 8192.
        binary = int(number * 1.024)
        return Problem(f"{word} could mean {number} or {binary}", "Write the number in full.")
    has_bad_suffix = word[-1:].isalpha() and (flag_type != "si-int" or word.endswith("K"))
    if number is None or has_bad_suffix:
        remedy = "Write digits only, or put !expr before a formula."
        return Problem(f"takes a whole number, not {describe(word)}", remedy)
    return None


def _is_float(word: str) -> bool:
    try:
        return not math.isnan(float(word))
    except ValueError:
        return False


def _is_json(word: str) -> bool:
    try:
        json.loads(word)
    except (ValueError, RecursionError):
        return False
    return True
