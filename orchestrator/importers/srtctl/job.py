"""What a recipe asks of SLURM and of its containers."""

import re
import shlex
from collections.abc import Iterator, Sequence

from orchestrator.importers.srtctl.launch import Launch
from orchestrator.importers.srtctl.site import CONFIGS, REMAP_ROOT, SiteFile, directives
from orchestrator.importers.srtctl.values import typed
from orchestrator.importers.srtctl.workers import Workers
from orchestrator.importers.values import Document, present
from orchestrator.spec.schema.cluster import OWN_DIRECTIVES
from orchestrator.spec.schema.topology import Topology

_LONGEST_WAIT = 7 * 86400
# These folders are in every container that srtctl starts, and in none of orch's.
_MOUNTED = {
    CONFIGS: "Add it to the cluster file's mounts, as /path/to/srt-slurm/configs:/configs.",
    "/logs": "Name a folder that is among the cluster's mounts.",
    "/model": "The model has its own path here, which `orch plan` shows.",
}


def job_of(launch: Launch, groups: Sequence[Workers]) -> Document:
    recipe = launch.recipe
    check = recipe.health_check
    if "health_check" not in recipe.model_fields_set:
        check = launch.site.default_health_check or check
    wait = min(check.max_attempts * check.interval_seconds, _LONGEST_WAIT)
    _report_options(launch)
    return present(
        packing=_packing(launch, groups) or None,
        slurm=_slurm(launch),
        startup_timeout=wait if wait > Topology.model_fields["startup_timeout"].default else None,
    )


def setup_of(launch: Launch) -> str | list[str] | None:
    lines = (launch.site.default_bash_preamble or "").strip().splitlines()
    if script := launch.recipe.setup_script:
        # bash looks along PATH for a script, and srtctl looks in these two folders.
        found_by = "" if "/" in script else f"PATH={CONFIGS}:{CONFIGS}/patches:$PATH "
        path = f"{CONFIGS}/{script}" if "/" in script else script
        lines.append(f"{found_by}bash {shlex.quote(path)}")
    return lines[0] if len(lines) == 1 else lines or None


def _packing(launch: Launch, groups: Sequence[Workers]) -> bool | str:
    """Returns the plainest setting that needs as few hosts as srtctl's placement does."""
    per_node = launch.gpus_per_node
    sizes = [(group.count, group.gpus_held) for group in groups]
    apart = sum(count * -(-gpus // per_node) for count, gpus in sizes)
    by_role = sum(
        -(-count // (per_node // gpus)) if gpus < per_node else count * -(-gpus // per_node)
        for count, gpus in sizes
    )
    used, packing = (by_role, "role" if by_role < apart else False)
    if launch.recipe.resources.spread_workers:
        used, packing = apart, False
    elif by_role > launch.nodes and any(gpus < per_node for _, gpus in sizes):
        return True
    if used != launch.nodes:
        launch.made.mended(
            f"the job has {launch.nodes} nodes for workers, which take {used}",
            f"orch asks for {used}.",
            launch.at("roles", groups[-1].name, "nodes"),
        )
    return packing


def _slurm(launch: Launch) -> Document:
    recipe, given = launch.recipe, directives(launch.recipe.sbatch_directives)
    for name in [name for name in given if name in OWN_DIRECTIVES]:
        del given[name]
        origin = launch.at("sbatch_directives", name)
        launch.made.left_out(f"the directive {name}", "orch sets it from the plan.", origin)
    slurm = recipe.slurm
    return present(account=slurm.account, partition=slurm.partition, time=slurm.time_limit) | given


def _report_options(launch: Launch) -> None:
    recipe, made = launch.recipe, launch.made
    # orch's steps may use all the job's memory, and the cluster file that --site gives remaps root.
    implied = {("mem", "0"), *[(REMAP_ROOT, "")] * isinstance(launch.site, SiteFile)}
    options = [(name, text or "") for name, text in recipe.srun_options.items()]
    if words := [f"--{k}={v}".removesuffix("=") for k, v in options if (k, v) not in implied]:
        why = "Put them in the cluster file's container_args."
        made.left_out(f"the srun options {' '.join(words)}", why, launch.at("srun_options"))
    if mounts := [*recipe.extra_mount, *(f"{k}:{v}" for k, v in recipe.container_mounts.items())]:
        origin = launch.at("extra_mount" if recipe.extra_mount else "container_mounts")
        why = "Put them in the cluster file's mounts."
        made.left_out(f"the mounts {', '.join(mounts)}", why, origin)
    if recipe.resources.het_jobs:
        why = "orch submits one job for both roles."
        made.left_out("het_jobs", why, launch.at("resources", "het_jobs"))
    if recipe.profiling.get("type", "none") != "none":
        why = "The workers run without a profiler. To start them under one, set wrapper."
        made.left_out("profiling", why, launch.at("profiling"))
    for key in ("observability", "telemetry"):
        switches = typed(getattr(recipe, key))
        if switches.get("enabled") or switches.get("enable_otel") or switches.get("tachometer"):
            why = "Its collectors and exporters are not started."
            made.left_out(key, why, launch.at(key))


def report_paths(launch: Launch, document: Document) -> None:
    """Warns of text that means something only in srtctl's containers."""
    texts = list(_texts(document | dict.fromkeys(("model", "image", "setup"))))
    script = launch.recipe.setup_script
    for folder, remedy in _MOUNTED.items():
        users = [name for name, text in texts if re.search(rf"(^|[\s=:\"]){folder}(/|$)", text)]
        users = [*dict.fromkeys(users), *([script] if script and folder == CONFIGS else [])]
        if users and folder not in launch.site.mounts:
            what = f"srtctl's {folder} folder, for {', '.join(users)}"
            launch.made.left_out(what, remedy, launch.at())


def _texts(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(child, key if isinstance(key, str) else name)
