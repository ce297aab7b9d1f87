"""Names and values, against the catalog of the engine's version."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.config.schema import describe
from orchestrator.config.values import version_key
from orchestrator.diagnostics import Level, suggest
from orchestrator.engines.catalog import Catalog
from orchestrator.engines.flag_checks import name_problem, value_problem
from orchestrator.engines.sglang.catalog import known_versions, router_catalog, server_catalog
from orchestrator.plan import Kind, Setting
from orchestrator.plan.rules import Draft, Finding, rule, whole

# The router's catalog is of this SGLang's time. Later images may carry a newer router.
_HAS_KNOWN_ROUTER = (0, 5, 12)

_REPLACED = {
    "SGLANG_DISAGGREGATION_NUM_PRE_ALLOCATE_REQS": "Use --disaggregation-decode-extra-slots.",
    "SGLANG_ENABLE_SPEC_V2": "Remove it.",
}
_SHELL_VARIABLES = {
    "MORI_MAX_DISPATCH_TOKENS": "limits.dispatch_tokens",
    "MORI_MOE_MAX_INPUT_TOKENS": "limits.moe_max_input_tokens",
    "MORI_COMBINE_DTYPE": "combine_dtype",
}
_VALUE_PATTERNS = {
    "int": (r"\s*[+-]?\d+(_\d+)*\s*", "a whole number"),
    "float": (r"\s*[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)\s*", "a number"),
    "bool": (r"true|false|1|0", "true, false, 1 or 0"),
}


@dataclass(frozen=True)
class Spelt:
    setting: Setting
    catalog: Catalog
    program: str
    doubt: Level | None  # "warning" if the catalog is only the nearest one

    @property
    def name(self) -> str:
        return self.setting.key.name

    def finding(self, message: str, remedy: str) -> Finding:
        return Finding(message, remedy, self.setting.origin, self.doubt)


def _spelt(draft: Draft, kind: Kind) -> Iterator[Spelt]:
    version = version_key(draft.plan.engine_version)
    catalog = server_catalog(draft.plan.engine_version)
    doubt: Level | None = None if version == version_key(catalog.version) else "warning"
    for setting in (s for group in draft.plan.groups for s in group.active.values()):
        if setting.key.kind == kind:
            yield Spelt(setting, catalog, f"SGLang {catalog.version}", doubt)
    doubt = None if version == _HAS_KNOWN_ROUTER else "warning"
    for setting in draft.plan.router_settings:
        if setting.key.kind == kind == "flag" and setting.value is not None:
            router = router_catalog()
            yield Spelt(setting, router, f"sglang-router {router.version}", doubt)


def each_flag(draft: Draft) -> Iterator[Spelt]:
    return _spelt(draft, "flag")


def each_variable(draft: Draft) -> Iterator[Spelt]:
    return _spelt(draft, "env")


@rule("unknown-version", "warning", "the catalogs that orch ships", whole)
def unknown_version(draft: Draft) -> Iterator[Finding]:
    """Flags and variables change between versions, so the nearest known one is only a guide."""
    version = draft.plan.engine_version
    nearest = server_catalog(version).version
    if version_key(version) != version_key(nearest):
        yield Finding(
            f"SGLang {version} is not known, so it is checked against {nearest} with warnings only",
            f"The known versions are {' and '.join(known_versions())}.",
            draft.topology.node.origin("engine_version"),
        )


@rule("unknown-flag", "error", "server_args.py", each_flag)
def unknown_flag(flag: Spelt) -> Iterator[Finding]:
    """The parser stops at a flag that it does not have. The router's runs only after loading."""
    if problem := name_problem(flag.name, flag.catalog, flag.program):
        yield flag.finding(*problem)


@rule("bad-flag-value", "error", "server_args.py", each_flag)
def bad_flag_value(flag: Spelt) -> Iterator[Finding]:
    """The parser stops at an unknown choice, a wrong type or a wrong number of values."""
    spec = flag.catalog.flags.get(flag.name)
    if spec is None or spec.replaced_by is not None:
        return
    if problem := value_problem(flag.name, flag.setting.value, spec):
        yield flag.finding(*problem)


@rule("unknown-variable", "warning", "environ.py", each_variable)
def unknown_variable(variable: Spelt) -> Iterator[Finding]:
    """A variable that nothing reads has no effect, and no log line says so."""
    name, known = variable.name, variable.catalog.variables
    if name in known:
        return
    stem = re.sub(r"_(PREFILL|DECODE)$", "", name)
    if stem in _SHELL_VARIABLES:
        message = f"{name} belongs to InferenceX's scripts, and no engine reads it"
        yield variable.finding(message, f"Set the group's {_SHELL_VARIABLES[stem]}.")
    elif name.startswith("SGLANG_") or _is_near_miss(name, variable.catalog):
        remedy = _REPLACED.get(name) or suggest(name, known)
        yield variable.finding(f"{variable.program} does not read {name}", remedy or "Remove it.")


def _is_near_miss(name: str, catalog: Catalog) -> bool:
    """Whether it is one of SGLang's names with a misspelt prefix, or one of MoRI's without it."""
    prefix = name.partition("_")[0].upper()
    if prefix == "MORI":
        return f"SGLANG_{name}" in catalog.variables
    return difflib.SequenceMatcher(None, prefix, "SGLANG").ratio() > 0.8


@rule("removed-variable", "error", "arg_groups/validation_hook.py", each_variable)
def removed_variable(variable: Spelt) -> Iterator[Finding]:
    """SGLang 1.0 refuses to start while a variable that it removed is set."""
    name, known = variable.name, variable.catalog.variables
    message = f"{variable.program} refuses to start with {name}"
    renamed = re.sub("^SGL_", "SGLANG_", name)
    if known.get(name) == "removed":
        yield variable.finding(message, "Remove it.")
    elif renamed != name and renamed in known and version_key(variable.catalog.version) >= (1,):
        yield variable.finding(message, f"Use {renamed}.")


@rule("bad-variable-value", "error", "environ.py, utils/common.py", each_variable)
def bad_variable_value(variable: Spelt) -> Iterator[Finding]:
    """SGLang replaces a value that it cannot read with its default, or with false, or it stops."""
    kind, text = variable.catalog.variables.get(variable.name, ""), str(variable.setting.value)
    pattern, wanted = _VALUE_PATTERNS.get(kind, (".*", ""))
    if not re.fullmatch(pattern, text, re.IGNORECASE | re.DOTALL | re.ASCII):
        message = f"{variable.name} is {describe(text)}, which SGLang may not read as you mean"
        # Some of its readers take yes and no, and none stops at a bad switch.
        level = "warning" if kind == "bool" else variable.doubt
        yield Finding(message, f"Give {wanted}.", variable.setting.origin, level)
