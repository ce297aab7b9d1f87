"""The rules that check flags and variables against the catalog of the engine's version."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from orchestrator.adapters.catalog import Catalog, Problem, name_problem, value_problem
from orchestrator.adapters.engines import Engine
from orchestrator.adapters.frontends import frontend_of
from orchestrator.spec.diagnostics import Level, nearest
from orchestrator.spec.plan import Key, Kind, Plan, Setting
from orchestrator.spec.plan.rules import Draft, Finding, rule, whole
from orchestrator.spec.schema.validation import describe
from orchestrator.spec.schema.values import version_key

_PARSER = "the engine's argument parser"
_MAX_FLAGS_NAMED = 3
_VALUE_PATTERNS = {
    "int": (r"\s*[+-]?\d+(_\d+)*\s*", "a whole number"),
    "float": (r"\s*[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)\s*", "a number"),
    "bool": (r"true|false|1|0", "true, false, 1 or 0"),
}


@dataclass(frozen=True)
class CatalogedSetting:
    """A flag or a variable to check, with the lists of those that its engine or router accepts."""

    setting: Setting
    engine: Engine
    title: str  # the program's name, for messages
    catalog: Catalog  # the catalog that is nearest to the program's version
    catalogs: list[Catalog]  # the catalogs of all known versions
    is_exact: bool  # whether `catalog` is known to be that of the very version that will run
    # True if the topology states no version and its image has a tag such as "nightly". The default
    # version's catalog then applies, except that an unknown name may be a new one.
    is_assumed: bool = False

    @property
    def name(self) -> str:
        return self.setting.key.name

    @property
    def level(self) -> Level | None:
        """The severity of a finding about this setting, or None for the rule's usual severity.

        It is "warning" if the setting is checked against the flags of what may be another version.
        """
        return None if self.is_exact or self.is_assumed else "warning"

    @property
    def is_listed(self) -> bool:
        """Whether the engine accepts this flag (for --flag.field, the part before the dot)."""
        spec = self.catalog.flags.get(self.name.partition(".")[0])
        return spec is not None and spec.replaced_by is None

    @property
    def is_misspelt(self) -> bool:
        return _is_misspelt(self.setting.key, *self.catalogs)

    def finding(self, message: str, remedy: str) -> Finding:
        return Finding(message, remedy, self.setting.origin, self.level)


@functools.lru_cache(maxsize=4096)  # The entries of a suite share nearly all their names.
def _is_misspelt(key: Key, *catalogs: Catalog) -> bool:
    """Return whether a flag or variable is unknown, but about one letter away from a known one."""
    name = key.name.partition(".")[0]
    tables = [known.spellings if key.kind == "flag" else known.variables for known in catalogs]
    if any(name in table for table in tables):
        return False
    similar = (other for table in tables for other in table if abs(len(other) - len(name)) < 2)
    return bool(nearest(name, similar, cutoff=1 - 1.1 / max(len(name), 5)))


def _cataloged_settings(draft: Draft, kind: Kind) -> Iterator[CatalogedSetting]:
    """Yield the plan's flags or variables (by `kind`), each with what its program is known to take.

    Those of an engine or a router for which orch has no list of flags are left out.
    """
    plan = draft.plan
    frontend = frontend_of(plan)
    engine = frontend.engine
    is_assumed = not draft.topology.spec.engine_version and _has_unversioned_image(plan)
    is_exact = not is_assumed and version_key(engine.version) == version_key(engine.catalog.version)
    for group in plan.groups:
        for key, setting in group.active.items():
            if key.kind != kind or not engine.catalogs:
                continue
            is_unlisted_flag = kind == "flag" and key.name not in engine.catalog.flags
            if not (is_unlisted_flag and frontend.has_rank_flag(key.name)):
                catalogs = (engine.title, engine.catalog, engine.catalogs)
                yield CatalogedSetting(setting, engine, *catalogs, is_exact, is_assumed)
    if kind == "flag" and frontend.catalogs:
        for setting in plan.router_settings:
            if setting.key.kind == "flag" and setting.value is not None:
                catalogs = (frontend.name, frontend.catalog, frontend.catalogs)
                yield CatalogedSetting(setting, engine, *catalogs, frontend.is_catalog_exact)


def _has_unversioned_image(plan: Plan) -> bool:
    """Return whether a worker runs in an image with a tag such as "nightly" or "latest"."""
    images = (rank.image for rank in plan.ranks if plan.container != "none")
    return any(re.search(r"[:-](nightly|latest|dev)", image or "") for image in images)


def each_flag(draft: Draft) -> Iterator[CatalogedSetting]:
    return _cataloged_settings(draft, "flag")


def each_variable(draft: Draft) -> Iterator[CatalogedSetting]:
    return _cataloged_settings(draft, "env")


@rule("unknown-version", "note", "the catalogs that orch ships", whole)
def unknown_version(draft: Draft) -> Iterator[Finding]:
    """orch has no catalog of the flags of this engine version.

    Flags change between versions, so orch checks them just before the launch, with the parser in
    the image.
    """
    doubted = [flag for flag in each_flag(draft) if not flag.is_exact]
    if not doubted:
        return
    unsettled = dict.fromkeys(
        f"--{flag.name}" for flag in doubted if not flag.is_listed or _value_problem(flag)
    )
    more = (
        f" and {len(unsettled) - _MAX_FLAGS_NAMED} more"
        if len(unsettled) > _MAX_FLAGS_NAMED
        else ""
    )
    which = f"{', '.join(list(unsettled)[:_MAX_FLAGS_NAMED])}{more}" if unsettled else "the flags"
    titles = " or ".join(dict.fromkeys(flag.title for flag in doubted))
    yield Finding(
        f"orch has no catalog of flags for this version of {titles}, so it will check {which} in "
        "the image before the launch",
        "",
        draft.topology.node.origin("engine_version"),
    )


@rule("unknown-flag", "error", _PARSER, each_flag)
def unknown_flag(flag: CatalogedSetting) -> Iterator[Finding]:
    """This version of the engine or the router has no such flag, and would not start.

    If orch has no catalog for the version, it only warns of a name that is close to a known flag.
    """
    catalog, name = flag.catalog, flag.name
    if name in catalog.aliases or not (flag.is_exact or flag.is_misspelt):
        return
    problem = name_problem(name, catalog, f"{flag.title} {catalog.version}")
    if problem and catalog.expand_abbreviation(name) == name:
        yield flag.finding(*problem)


@rule("bad-flag-value", "error", _PARSER, each_flag)
def bad_flag_value(flag: CatalogedSetting) -> Iterator[Finding]:
    """A flag has an unknown choice, a value of the wrong type or the wrong number of values.

    The engine would not start. The rule also checks the top-level fields of vLLM's transfer,
    speculative and compilation configs.
    """
    # Another version may have other choices and fields, but seldom other types.
    if problem := _value_problem(flag, with_choices=flag.is_exact):
        yield flag.finding(*problem)


def _value_problem(flag: CatalogedSetting, *, with_choices: bool = True) -> Problem | None:
    """Return what the parser would refuse in the flag's value, or None if it would take it."""
    spec = flag.catalog.flags.get(flag.name)
    if spec is None or spec.replaced_by is not None:
        return None
    spec = spec if with_choices else replace(spec, choices=[], fields={})
    return value_problem(flag.name, flag.setting.value, spec)


@rule("unknown-variable", "warning", "the engine's source", each_variable)
def unknown_variable(variable: CatalogedSetting) -> Iterator[Finding]:
    """This version of the engine does not read this `SGLANG_*`, `VLLM_*` or `ATOM_*` variable, so
    the variable has no effect.

    If orch has no catalog for the version, it reports only likely typos and names that no release
    reads.
    """
    engine, name = variable.engine, variable.name
    if name in engine.unread_variables:
        message = f"no release of {engine.title} reads {name}"
        yield Finding(message, engine.unread_variables[name], variable.setting.origin)
    elif name not in variable.catalog.variables and (variable.is_exact or variable.is_misspelt):
        problem = engine.variable_problem(name)
        if problem:
            yield Finding(*problem, variable.setting.origin)


@rule("bad-variable-value", "error", "the engine's source", each_variable)
def bad_variable_value(variable: CatalogedSetting) -> Iterator[Finding]:
    """The engine cannot parse the value of an environment variable.

    The engine would stop, or use a default instead. The finding is a warning for an on/off
    variable.
    """
    kind = variable.catalog.variables.get(variable.name, "")
    text = str(variable.setting.value)
    pattern, wanted = _VALUE_PATTERNS.get(kind, (".*", ""))
    if not re.fullmatch(pattern, text, re.IGNORECASE | re.DOTALL | re.ASCII):
        message = f"{variable.name} is {describe(text)}, which the engine may not read as you mean"
        # Some code in the engine also takes yes and no, and a bad switch never stops the engine.
        level = "warning" if kind == "bool" else variable.level
        yield Finding(message, f"Give {wanted}.", variable.setting.origin, level)
