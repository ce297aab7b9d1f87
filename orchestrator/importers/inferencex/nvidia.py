"""A multi-node key of the NVIDIA file, each of whose rows names an srtctl recipe."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.importers.factoring import suite_text, unused_name
from orchestrator.importers.inferencex.master import (
    AgenticRow,
    Config,
    Row,
    agentic_rows,
    fixed_rows,
)
from orchestrator.importers.inferencex.rows import concurrencies_of, note_replay_gaps
from orchestrator.importers.source import Imported, as_written, inexpressible, line
from orchestrator.importers.srtctl.launch import Launch
from orchestrator.importers.srtctl.site import Site
from orchestrator.importers.srtctl.topology import Converted, convert, read_launch
from orchestrator.importers.srtctl.variants import base_of, read_recipe, variants_of
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.filesystem import safe_file_name
from orchestrator.spec.schema.parallel import parse_parallel
from orchestrator.spec.schema.values import ROLES
from orchestrator.spec.yaml.node import YamlNode

FRAMEWORKS = ("dynamo-sglang", "dynamo-vllm", "dynamo-trt", "vllm")
_RECIPE_WINS = (
    "The recipe is followed. Check that it is from the branch that the key's runner pins."
)
_IN_A_CHECKOUT = "benchmarks/multi_node/srt-slurm-recipes"

_Document = dict[str, Any]


class NvidiaSuite:
    def __init__(self, node: YamlNode, master: Path, folders: Sequence[Path]) -> None:
        self.node, self.master, self.made = node, master, Imported()
        self.config = self.made.read(Config, node)
        for folder in (folder for folder in folders if not folder.is_dir()):
            remedy = "Name the folder that holds the srtctl recipes."
            raise InputError.of("bad-value", f"{folder} is no folder", remedy, Origin("--recipes"))
        above = master.absolute().parents[:3]
        self.folders = folders or [*(each / _IN_A_CHECKOUT for each in above), master.parent]

    def write(self, key: str) -> None:
        variants: dict[str, Converted] = {}
        rows = [*fixed_rows(self.config, self.node), *agentic_rows(self.config, self.node)]
        for lengths, row, where in rows:
            for converted in self._launches(row, where):
                self._set_workload(converted.document, lengths, row, where)
                variants[unused_name(_name_of(converted.document), variants)] = converted
        if not variants:
            remedy = "Give --recipes for InferenceX's own recipes, and again for srt-slurm's."
            message = f"{key} has no row whose recipe was found"
            error = InputError.of("no-recipes", message, remedy, line(self.node))
            raise InputError(*self.made.diagnostics, *error.diagnostics)
        first, name = next(iter(variants.values())), f"{safe_file_name(key)}.yaml"
        comment = f"From {self.master.name}, by `orch import inferencex`.\n{first.nodes_in_words}"
        documents = {label: each.document for label, each in variants.items()}
        self.made.files[name] = suite_text(key[:100], documents, comment)
        self.made.assumed[name] = first.cluster

    def _launches(self, row: Row, where: Origin) -> Iterator[Converted]:
        words = (word.partition("=") for word in (*row.prefill.settings, *row.decode.settings))
        settings = {name.strip(): value.strip() for name, _, value in words}
        for node in self._recipes(settings.pop("CONFIG_FILE", ""), where):
            launch = self._without_aliases(read_launch(node, Site(), self.made))
            converted = convert(launch, with_benchmark=not isinstance(row, AgenticRow))
            converted.document["labels"]["model"] = self.config.prefix
            converted.document["mode"] = "throughput"
            self._apply(dict(settings), converted.document, where)
            self._check_labels(row, converted.document, where)
            yield converted

    def _without_aliases(self, launch: Launch) -> Launch:
        """Its runners write a site file, in which a recipe's aliases stand for the key's own."""
        model, image = launch.recipe.model.path, launch.recipe.model.container or ""
        images = {} if "/" in image else {image: self.config.image}
        site = Site(model_paths={model: f"hf:{self.config.model}"}, containers=images)
        return replace(launch, site=site)

    def _recipes(self, given: str, where: Origin) -> list[YamlNode]:
        name, _, selector = given.removeprefix("recipes/").partition(":")
        if not (path := self._find(name)):
            what = f"the row for {name or 'an unnamed recipe'}, which was not found"
            why = "Give --recipes with its folder. It may be on another branch of srt-slurm."
            self.made.left_out(what, why, where)
            return []
        root = read_recipe(path, self.made)
        variants = variants_of(root, self.made)
        variants += [base_of(root)] if selector == "base" and root.has("base") else []
        pattern = re.compile(rf"{re.escape(selector)}(\[\d+\])?" if selector else ".*")
        if not (chosen := [each.node for each in variants if pattern.fullmatch(each.selector)]):
            remedy = suggest(selector, (each.selector for each in variants if each.selector))
            raise InputError.of("bad-value", f"{path} has no {selector}", remedy, where)
        return chosen

    def _find(self, name: str) -> Path | None:
        """A folder may be that of the recipes, or a checkout, or hold several checkouts."""
        if not name or ".." in Path(name).parts or Path(name).is_absolute():
            return None
        roots = (
            r for f in self.folders for r in (f, *sorted(f.glob("*/")), *sorted(f.glob("*/*/")))
        )
        return next((root / name for root in roots if os.path.isfile(root / name)), None)

    def _apply(self, settings: dict[str, str], document: _Document, where: Origin) -> None:
        if partition := settings.pop("SLURM_PARTITION", None):
            document.setdefault("slurm", {})["partition"] = partition
        length = settings.pop("SYNTHETIC_ACCEPTANCE_LENGTH", "")
        if settings.pop("SYNTHETIC_ACCEPTANCE", "").lower() == "true":
            if not re.fullmatch(r"[1-9]\d?(\.\d{1,6})?", length):
                remedy = "Give SYNTHETIC_ACCEPTANCE_LENGTH, such as 2.5."
                raise inexpressible("synthetic acceptance of no stated length", remedy, where)
            for role in (role for role in ROLES if role in document):
                if forced := _forced_acceptance(document["engine"], document[role], float(length)):
                    case = {"when": {"mode": "throughput", "role": role}} | forced
                    document.setdefault("cases", []).append(case)
        if recipe := settings.pop("EVAL_CONFIG_FILE", None):
            why = "Evaluate with mode: accuracy, or import it with `orch import srtctl`."
            self.made.left_out(f"the evaluation's own recipe, {recipe}", why, where)
        for name in settings:
            why = "If the engine should read it, add it to env."
            self.made.left_out(f"the setting {name}", why, where)

    def _check_labels(self, row: Row, document: _Document, where: Origin) -> None:
        """InferenceX files its results under the row, and launches the recipe."""
        if (image := document["image"]) != (stated := self.config.image.replace("#", "/", 1)):
            message = f"the key's image is {stated}, and this row's recipe has {image}"
            self.made.mended(message, _RECIPE_WINS, where)
        for role, workers in (("prefill", row.prefill), ("decode", row.decode)):
            if role in document and (count := document[role]["workers"]) != workers.count:
                message = f"the row has {workers.count} {role} workers, and its recipe has {count}"
                self.made.mended(message, _RECIPE_WINS, where)

    def _set_workload(
        self, document: _Document, lengths: tuple[int, int] | None, row: Row, where: Origin
    ) -> None:
        listed = concurrencies_of(row, where, self.made)
        if not lengths:
            note_replay_gaps(self.made)
            document["sweep"] = {"trace": "agentx", "concurrency": listed}
            return
        stated = {"isl": lengths[0], "osl": lengths[1], "concurrency": listed}
        sweep = document["sweep"] = stated | document.get("sweep", {})
        for name, value in stated.items():
            if sweep[name] != value and (name != "concurrency" or {*sweep[name]} != {*listed}):
                message = f"the row's {name} is {value}, and its recipe's is {sweep[name]}"
                self.made.mended(message, _RECIPE_WINS, where)


def _forced_acceptance(engine: str, group: _Document, length: float) -> _Document:
    """Return the settings that make this group accept so many tokens a step, right or not."""
    if engine == "sglang":
        env = {
            "SGLANG_SIMULATE_ACC_LEN": length,
            "SGLANG_SIMULATE_ACC_METHOD": "match-expected",
            "SGLANG_SIMULATE_ACC_TOKEN_MODE": "real-draft-token",
        }
        return {"env": env}
    if engine == "trtllm":  # It counts only the drafted tokens.
        drafted = as_written(f"{length - 1:g}")
        return {"env": {"TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": drafted}}
    if not group.get("mtp"):
        return {}
    forced = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": length}
    given = group.get("flags", {}).get("speculative-config")
    # A map is merged with the group's own, but text replaces it.
    config = json.dumps(json.loads(given) | forced) if isinstance(given, str) else forced
    return {"flags": {"speculative-config": config}}


def _name_of(document: _Document) -> str:
    groups = {
        letter: document.get(role) for letter, role in zip(("P", "D", ""), ROLES, strict=True)
    }
    parts = [f"{g['workers']}{k}x{parse_parallel(g['parallel'])}" for k, g in groups.items() if g]
    mtp = (groups["D"] or groups[""] or {}).get("mtp")
    sweep = document["sweep"]
    workload = "agentic" if "trace" in sweep else f"{sweep['isl']}x{sweep['osl']}"
    return "-".join([*parts, *[f"mtp{mtp}"] * bool(mtp), workload, f"c{max(sweep['concurrency'])}"])
