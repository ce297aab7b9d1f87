"""These checks cover SGLang's variables, which are easily confused with MoRI's and InferenceX's."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from orchestrator.adapters.catalog import Catalog, Problem, nearest_catalog
from orchestrator.spec.diagnostics import suggest
from orchestrator.spec.plan.rules import Draft, Finding, rule, whole
from orchestrator.spec.schema.values import version_key

_REPLACED = {
    "SGLANG_DISAGGREGATION_NUM_PRE_ALLOCATE_REQS": "Use --disaggregation-decode-extra-slots.",
    "SGLANG_ENABLE_SPEC_V2": "Remove it.",
}
_SHELL_VARIABLES = {
    "MORI_MAX_DISPATCH_TOKENS": "limits.dispatch_tokens",
    "MORI_MOE_MAX_INPUT_TOKENS": "limits.moe_max_input_tokens",
    "MORI_COMBINE_DTYPE": "combine_dtype",
}


def variable_problem(name: str, catalog: Catalog) -> Problem | None:
    stem = re.sub(r"_(PREFILL|DECODE)$", "", name)
    if stem in _SHELL_VARIABLES:
        message = f"{name} belongs to InferenceX's scripts, and no engine reads it"
        return message, f"Set the group's {_SHELL_VARIABLES[stem]}."
    if name.startswith("SGLANG_") or _is_near_miss(name, catalog):
        remedy = _REPLACED.get(name) or suggest(name, catalog.variables)
        return f"SGLang {catalog.version} does not read {name}", remedy or "Remove it."
    return None


def _is_near_miss(name: str, catalog: Catalog) -> bool:
    """Tells whether the name's SGLANG_ prefix is misspelt, or is missing before MORI_."""
    prefix = name.partition("_")[0].upper()
    if prefix == "MORI":
        return f"SGLANG_{name}" in catalog.variables
    return difflib.SequenceMatcher(None, prefix, "SGLANG").ratio() > 0.8


@rule("removed-variable", "error", "arg_groups/validation_hook.py", whole)
def removed_variable(draft: Draft) -> Iterator[Finding]:
    """SGLang 1.0 refuses to start while a variable that it removed is set."""
    version = draft.plan.engine_version
    catalog = nearest_catalog(Path(__file__).parents[1] / "catalogs", "sglang", version)
    is_exact = version_key(version) == version_key(catalog.version)
    for key, setting in (pair for group in draft.plan.groups for pair in group.active.items()):
        renamed, remedy = re.sub("^SGL_", "SGLANG_", key.name), ""
        if catalog.variables.get(key.name) == "removed":
            remedy = "Remove it."
        elif (
            renamed != key.name
            and renamed in catalog.variables
            and version_key(catalog.version) >= (1,)
        ):
            remedy = f"Use {renamed}."
        if remedy:
            message = f"SGLang {catalog.version} refuses to start with {key.name}"
            yield Finding(message, remedy, setting.origin, None if is_exact else "warning")
