"""Describes a multi-node key of NVIDIA's master config, each of whose rows names an srtctl recipe.

The recipe decides what is launched. A row's own workers, lengths and concurrencies only label
InferenceX's results, so they are compared with the recipe's, and a difference is a warning.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.importers.description import (
    Case,
    Description,
    Launch,
    Report,
    WorkerGroup,
    Workload,
    inexpressible,
)
from orchestrator.importers.engine_flags import as_scalar
from orchestrator.importers.readers.inferencex.master import (
    AgenticRow,
    FixedRow,
    KeyConfig,
    Row,
    agentic_rows,
    fixed_rows,
    key_suite,
    report_replay_differences,
    row_concurrencies,
    variant_name,
)
from orchestrator.importers.readers.sources import line_of, parse_source
from orchestrator.importers.readers.srtctl.job import Job, read_job
from orchestrator.importers.readers.srtctl.launch import describe_job
from orchestrator.importers.readers.srtctl.schema import SiteDefaults
from orchestrator.importers.readers.srtctl.variants import (
    base_variant,
    expand_variants,
    read_recipe_file,
)
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.schema.values import Role
from orchestrator.spec.yaml.node import YamlNode

SRTCTL_FRAMEWORKS = ("dynamo-sglang", "dynamo-vllm", "dynamo-trt", "vllm")
_RECIPES_IN_CHECKOUT = "benchmarks/multi_node/srt-slurm-recipes"


def read_nvidia_key(key: str, node: YamlNode, master: Path, folders: Sequence[Path]) -> Description:
    """Import one NVIDIA benchmark of InferenceX as a suite, with a variant for each srtctl recipe.

    `key` is the benchmark's name in the `master` config, and `node` is its YAML. The recipes that
    it selects are looked for in `folders` or, if there are none, in the checkout that holds
    `master`.
    """
    report = Report()
    config = parse_source(KeyConfig, node, report)
    for folder in folders:
        if not folder.is_dir():
            remedy = "Name the folder that holds the srtctl recipes."
            raise InputError.of(
                "bad-value", f"{folder} is not a folder", remedy, Origin("--recipes")
            )
    if not folders:
        checkouts = master.absolute().parents[:3]
        folders = [*(checkout / _RECIPES_IN_CHECKOUT for checkout in checkouts), master.parent]

    reader = _RowReader(config, folders, report)
    launches: list[Launch] = []
    for fixed in fixed_rows(config, node):
        launches += reader.describe_fixed(fixed)
    for row, origin in agentic_rows(config, node):
        launches += reader.describe_agentic(row, origin)
    if not launches:
        message = f"{key} has no row whose recipe was found"
        remedy = "Give --recipes for InferenceX's own recipes, and again for srt-slurm's."
        report.add("error", "no-recipes", message, remedy, line_of(node))
        raise InputError(*report.diagnostics)
    return Description("inferencex", report, [key_suite(key, master, launches)])


@dataclass
class _RowReader:
    """Converts the `search-space` items of an NVIDIA benchmark of InferenceX to suite variants."""

    config: KeyConfig
    folders: Sequence[Path]  # The recipes are looked for in these.
    report: Report

    def describe_fixed(self, fixed: FixedRow) -> Iterator[Launch]:
        """Yield a suite variant for each srtctl recipe that an InferenceX benchmark item selects.

        The item supplies the request lengths and concurrencies that a recipe lacks.
        """
        for launch in self._launches(fixed.row, fixed.origin):
            sweep = launch.sweep
            concurrencies = row_concurrencies(fixed.row, fixed.origin, self.report)
            sweep.isl = sweep.isl or fixed.isl
            sweep.osl = sweep.osl or fixed.osl
            sweep.concurrency = sweep.concurrency or concurrencies
            differences: list[tuple[str, object, object]] = []
            if sweep.isl != fixed.isl:
                differences.append(("isl", fixed.isl, sweep.isl))
            if sweep.osl != fixed.osl:
                differences.append(("osl", fixed.osl, sweep.osl))
            if set(sweep.concurrency) != set(concurrencies):
                differences.append(("concurrency", concurrencies, sweep.concurrency))
            for name, in_row, in_recipe in differences:
                message = f"the row's {name} is {in_row}, and its recipe's is {in_recipe}"
                self._report_mismatch(message, fixed.origin)
            workload = "agentic" if sweep.trace else f"{sweep.isl}x{sweep.osl}"
            launch.name = variant_name(launch, workload)
            yield launch

    def describe_agentic(self, row: AgenticRow, origin: Origin) -> Iterator[Launch]:
        """Yield a suite variant for each srtctl recipe that an InferenceX benchmark item selects.

        A replay of agent sessions takes the place of the recipe's own benchmark.
        """
        for launch in self._launches(row, origin):
            concurrencies = row_concurrencies(row, origin, self.report)
            report_replay_differences(self.report)
            launch.sweep = Workload(trace="agentx", concurrency=concurrencies)
            launch.name = variant_name(launch, "agentic")
            yield launch

    def _launches(self, row: Row, origin: Origin) -> Iterator[Launch]:
        pairs = (setting.partition("=") for setting in row.settings)
        settings = {name.strip(): value.strip() for name, _, value in pairs}
        for recipe in self._select_recipes(settings.pop("CONFIG_FILE", ""), origin):
            job = self._resolve_aliases(read_job(recipe, SiteDefaults(), self.report))
            launch = describe_job(job, with_benchmark=not isinstance(row, AgenticRow))
            launch.labels.model = self.config.model_prefix
            launch.mode = "throughput"
            self._apply_settings(dict(settings), launch, origin)
            self._check_image_and_workers(row, launch, origin)
            yield launch

    def _resolve_aliases(self, job: Job) -> Job:
        """Make an srtctl recipe's model and image aliases mean what InferenceX's config names."""
        model = job.recipe.model.path
        image = job.recipe.model.container or ""
        site = SiteDefaults(
            model_paths={model: f"hf:{self.config.model}"},
            containers={} if "/" in image else {image: self.config.image},
        )
        return replace(job, site=site)

    def _select_recipes(self, config_file: str, origin: Origin) -> list[YamlNode]:
        """Return the whole recipes that `FILE[:SELECTOR]` names, or none if FILE is not found."""
        name, _, selector = config_file.removeprefix("recipes/").partition(":")
        path = self._find_file(name)
        if not path:
            what = f"the row for {name or 'an unnamed recipe'}, which was not found"
            why = (
                "Pass the recipe's folder with --recipes. "
                "The recipe may be on another branch of srt-slurm."
            )
            self.report.left_out(what, why, origin)
            return []
        root = read_recipe_file(path, self.report)
        variants = expand_variants(root, self.report)
        if selector == "base" and root.has("base"):
            variants.append(base_variant(root))
        # A zip's selector without an index stands for all the zip's variants.
        pattern = re.compile(rf"{re.escape(selector)}(\[\d+\])?" if selector else ".*")
        selected = [variant.node for variant in variants if pattern.fullmatch(variant.selector)]
        if not selected:
            remedy = suggest(
                selector, (variant.selector for variant in variants if variant.selector)
            )
            raise InputError.of("bad-value", f"{path} has no {selector}", remedy, origin)
        return selected

    def _find_file(self, name: str) -> Path | None:
        """Look for a recipe's relative path in each folder and up to two levels below it.

        So a folder may be the one that holds the recipes, or a checkout, or hold several checkouts.
        """
        if not name or ".." in Path(name).parts or Path(name).is_absolute():
            return None
        for folder in self.folders:
            for root in (folder, *sorted(folder.glob("*/")), *sorted(folder.glob("*/*/"))):
                if os.path.isfile(root / name):
                    return root / name
        return None

    def _apply_settings(self, settings: dict[str, str], launch: Launch, origin: Origin) -> None:
        """Apply InferenceX's `additional-settings` to `launch`, and warn of any left out."""
        if partition := settings.pop("SLURM_PARTITION", None):
            launch.slurm["partition"] = partition
        length = settings.pop("SYNTHETIC_ACCEPTANCE_LENGTH", "")
        if settings.pop("SYNTHETIC_ACCEPTANCE", "").lower() == "true":
            if not re.fullmatch(r"[1-9]\d?(\.\d{1,6})?", length):
                remedy = "Give SYNTHETIC_ACCEPTANCE_LENGTH, such as 2.5."
                raise inexpressible("synthetic acceptance of no stated length", remedy, origin)
            for role, group in launch.groups.items():
                launch.cases.append(
                    _synthetic_acceptance(launch.engine, role, group, float(length))
                )
        if recipe := settings.pop("EVAL_CONFIG_FILE", None):
            why = "Evaluate with mode: accuracy, or import that recipe with `orch import srtctl`."
            self.report.left_out(f"the evaluation's own recipe, {recipe}", why, origin)
        for name in settings:
            why = "If the engine should read it, add it to env."
            self.report.left_out(f"the setting {name}", why, origin)

    def _check_image_and_workers(self, row: Row, launch: Launch, origin: Origin) -> None:
        image = self.config.image.replace("#", "/", 1)
        if launch.image != image:
            message = f"the key's image is {image}, and this row's recipe has {launch.image}"
            self._report_mismatch(message, origin)
        counts = {"prefill": row.prefill.count, "decode": row.decode.count}
        for role, group in launch.groups.items():
            if role in counts and group.workers != counts[role]:
                message = (
                    f"the row has {counts[role]} {role} workers, and its recipe has {group.workers}"
                )
                self._report_mismatch(message, origin)

    def _report_mismatch(self, message: str, origin: Origin) -> None:
        fix = (
            "The import uses the recipe's value. "
            "Check that the recipe is from the branch that the key's runner pins."
        )
        self.report.source_fault(message, fix, origin)


def _synthetic_acceptance(
    engine: str | None, role: Role, group: WorkerGroup, length: float
) -> Case:
    """Return the case that makes a role accept `length` tokens in each speculative step.

    The tokens are accepted whether they are right or not, so this applies only in throughput mode.
    """
    case = Case({"mode": "throughput", "role": role})
    if engine == "sglang":
        case.env = {
            "SGLANG_SIMULATE_ACC_LEN": length,
            "SGLANG_SIMULATE_ACC_METHOD": "match-expected",
            "SGLANG_SIMULATE_ACC_TOKEN_MODE": "real-draft-token",
        }
    elif engine == "trtllm":  # TensorRT-LLM counts only the drafted tokens.
        case.env = {"TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": as_scalar(f"{length - 1:g}")}
    elif group.mtp:
        synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": length}
        config = group.flags.get("speculative-config")
        # A case's map is merged with the group's map, but would replace the group's text.
        if isinstance(config, str):
            case.flags = {"speculative-config": json.dumps(json.loads(config) | synthetic)}
        else:
            case.flags = {"speculative-config": synthetic}
    return case
