"""An sglang-disagg key of InferenceX's master config, as a suite."""

import re
from collections.abc import Iterator
from typing import Any

from orchestrator.importers.inferencex.master import (
    AGENTIC,
    FIXED,
    AgenticRow,
    Config,
    Row,
    fixed_rows,
)
from orchestrator.importers.inferencex.models import ModelRecipe
from orchestrator.importers.inferencex.rows import concurrencies_of, groups_of, note_replay_gaps
from orchestrator.importers.inferencex.scripts import (
    DEEPSEEK_V4,
    NEWER,
    OLDER,
    add_recipe,
    commit_of,
)
from orchestrator.importers.source import Imported, inexpressible, line
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.filesystem import safe_file_name
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.writer import write_yaml

FRAMEWORK = "sglang-disagg"
ROUTER = "sglang-router"

_Variant = dict[str, Any]


class AmdSuite:
    def __init__(self, node: YamlNode, models: YamlNode) -> None:
        self.models, self.commit, self.made = models, commit_of(node, models), Imported()
        self.node = node
        self.config = self.made.read(Config, node)
        for key in (key for key in ("multinode", "disagg") if not getattr(self.config, key)):
            remedy = f"{FRAMEWORK} always launches prefill and decode apart. Correct the key."
            raise inexpressible(f"{key}: false", remedy, line(node, key))

    def write(self, key: str, source: str) -> None:
        config, made = self.config, self.made
        if not (variants := [*self._fixed(), *self._agentic()]):
            error = InputError.of(
                "bad-value", f"{key} has no {FIXED} entry", "Pick another key.", line(self.node)
            )
            raise InputError(*made.diagnostics, *error.diagnostics)
        names = [variant["name"] for variant in variants]
        for number, variant in enumerate(variants):
            variant["name"] += f"-{number + 1}" if names.count(names[number]) > 1 else ""
        head = {"name": key[:100]}
        if all(variant["extends"] == variants[0]["extends"] for variant in variants):
            head["extends"] = variants[0]["extends"]
            variants = [{k: v for k, v in each.items() if k != "extends"} for each in variants]
        labels = {
            "hardware": config.runner.removeprefix("cluster:").partition("-")[0],
            "model": config.prefix,
            "precision": config.precision,
        }
        made.files[f"{safe_file_name(key)}.yaml"] = write_yaml(
            head,
            {"model": config.model, "image": config.image, **self._version(), "labels": labels},
            {"mode": "throughput"},
            # The older scripts speculate on decode alone, whatever SGLang's version.
            {"prefill": {"mtp": 0} if self.commit == OLDER else {}},
            {"variants": variants},
            comment=f"From {source}, by `orch import inferencex`.",
        )
        made.not_needed(
            "the runner's RDMA devices, traffic class and model folder",
            "They go in the cluster file.",
        )
        made.not_needed("the accuracy threshold", "It is in neither file. Set eval.threshold.")
        made.not_needed(
            f"any change to its scripts after commit {self.commit}",
            "The variables and MoRI limits are in neither file, and are those of that commit.",
        )

    def _version(self) -> dict[str, str]:
        tag = self.config.image.rpartition(":")[2]
        if found := re.search(r"(?<![\w.])v?(\d{1,3}\.\d{1,3}\.\d{1,3})(?!\d)", tag):
            return {"engine_version": found[1]}
        self.made.left_out("the engine's version", "The image's tag has none. Set engine_version.")
        return {}

    def _recipe(self, *, is_agentic: bool) -> ModelRecipe:
        name = self.config.model_name
        return ModelRecipe(self.models, name, self.commit, self.made, is_agentic=is_agentic)

    def _fixed(self) -> Iterator[_Variant]:
        listed = list(fixed_rows(self.config, self.node))
        if not listed:
            return
        path = (recipe := self._recipe(is_agentic=False)).write()
        for (isl, osl), row, where in listed:
            widths = concurrencies_of(row, where, self.made)
            sweep = {"isl": isl, "osl": osl, "concurrency": widths}
            variant = self._variant(row, recipe, f"{isl}x{osl}", sweep, where)
            yield variant | {"extends": path}
            if 1 in widths and self.commit == NEWER:
                self.made.not_needed("the 16 prompts of concurrency 1", "orch sends 10.")

    def _agentic(self) -> Iterator[_Variant]:
        made, at = self.made, ("scenarios", AGENTIC)
        if self.commit == OLDER or self.config.model_name != DEEPSEEK_V4:
            if self.node.has(*at):
                why = f"Only {DEEPSEEK_V4} has a known script for it, from commit {NEWER}."
                made.left_out(f"the scenario {AGENTIC}", why, line(self.node, *at))
            return
        for n, sessions in enumerate(self.config.scenarios.sessions):
            path = (recipe := self._recipe(is_agentic=True)).write()
            note_replay_gaps(made)
            if sessions.dram_share:
                why = "Its scripts size this model's host cache by a ratio instead."
                made.not_needed("dram-utilization", why, line(self.node, *at, n))
            for m, row in enumerate(sessions.space):
                where = line(self.node, *at, n, "search-space", m)
                parts = ["agentic", *self._offloading(row, where)]
                parents = [path, *(f"recipes/{add_recipe(part, made)}" for part in parts)]
                # The router keeps a session on one DP rank by this header.
                header = {"aiperf_args": ["--session-header=X-SMG-Routing-Key"]}
                # Each concurrency gets a launch of its own, with limits that follow it.
                for width in concurrencies_of(row, where, made):
                    sweep = {"concurrency": [width], **(header if row.prefill.dp_attention else {})}
                    yield self._variant(row, recipe, parts[-1], sweep, where) | {"extends": parents}

    def _offloading(self, row: AgenticRow, where: Origin) -> list[str]:
        backend = row.offloader.name if row.offloader else "no backend"
        if (row.offloading, backend) not in (("none", "no backend"), ("dram", "hicache")):
            remedy = "Its scripts offload only to dram, with the backend hicache."
            raise inexpressible(f"kv-offloading {row.offloading} with {backend}", remedy, where)
        if row.offloader and row.offloader.version:
            self.made.not_needed("the version of hicache", "It is part of the image's SGLang.")
        return [backend] if row.offloader else []

    def _variant(
        self, row: Row, recipe: ModelRecipe, workload: str, sweep: dict[str, Any], where: Origin
    ) -> _Variant:
        self._check_labels(row, recipe, where)
        groups, highest = groups_of(row, self.commit, where, self.made), max(sweep["concurrency"])
        for role, parallel in ((role, group["parallel"]) for role, group in groups.items()):
            if parallel.startswith("D") and not recipe.has_dp_attention:
                message = f"{role} has dp-attn, and {recipe.name} has no --enable-dp-attention"
                self.made.mended(message, "It is added.", where)
            if parallel.startswith("DEP") and highest % int(parallel[3:]):
                message = f"{highest} requests do not divide among the ranks of {role}'s {parallel}"
                self.made.mended(message, "Its limits are rounded up, so that none is lost.", where)
        shapes = [f"{g['workers']}{role[0].upper()}x{g['parallel']}" for role, g in groups.items()]
        shapes += [f"mtp{groups['decode']['mtp']}"] if "mtp" in groups["decode"] else []
        return {"name": "-".join([*shapes, workload, f"c{highest}"]), **groups, "sweep": sweep}

    def _check_labels(self, row: Row, recipe: ModelRecipe, where: Origin) -> None:
        """Refuses a router or a transfer that the scripts would name and not launch."""
        for stack, origin in ((self.config, line(self.node)), (row, where)):
            if stack.router and stack.router.name != ROUTER:
                remedy = f"Its scripts always launch {ROUTER}. Correct the name."
                raise inexpressible(f"the router {stack.router.name}", remedy, origin)
            if stack.router and stack.router.version:
                why = "It is only a label. The image's own router runs, as in its scripts."
                self.made.not_needed(f"the router's version, {stack.router.version}", why)
            backend = recipe.transfer_backend
            if stack.transfer and stack.transfer.lower() != backend:
                what = f"kv-p2p-transfer {stack.transfer}, while {recipe.name} has {backend}"
                remedy = "Its scripts launch what base_flags names. Make the two files agree."
                raise inexpressible(what, remedy, origin)
