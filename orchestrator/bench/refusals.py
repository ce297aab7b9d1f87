"""What keeps a sweep from starting: settings that cannot work, or a folder of another run."""

import resource

from orchestrator.bench.replay import trace_digest
from orchestrator.bench.workloads import workload_of
from orchestrator.bench.workloads.datasets.dataset import dataset_of
from orchestrator.results import Point, RunRecord
from orchestrator.results.schema.point import METHOD_VERSION
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.results.verdict import NOTED_CLUMPED_FRACTION
from orchestrator.spec.diagnostics import InputError, Origin, RunError
from orchestrator.spec.plan import Plan
from orchestrator.spec.plan.identity import launch_differences
from orchestrator.spec.plan.secrets import is_masked_form, mask_sweep
from orchestrator.spec.schema.sweep import Sweep, Tag

_SPARE_FILES = 64
_NAMED_SETTINGS = 3


def refuse_unfit(sweep: Sweep, plan: Plan | None, *, here: bool = True) -> None:
    """Raises for all that is known to spoil the sweep. With `here`, this machine will run it."""
    if not sweep.concurrency:
        remedy = "Pass --conc, such as --conc 128,256,512. With a request rate, it is the cap."
        raise InputError.of("missing-key", "no concurrency is given", remedy, Origin("sweep"))
    if sweep.find and sweep.rates:
        message, remedy = "searches concurrencies at one rate", "Give one --request-rate, or none."
        raise InputError.of("bad-value", message, remedy, Origin("sweep.find"))
    highest = max(sweep.concurrency)
    if plan and plan.sized_for and highest > plan.sized_for:
        raise InputError.of(
            "concurrency-too-high",
            f"concurrency {highest} is above {plan.sized_for}, which the limits of "
            f"{plan.name}'s servers were derived from",
            f"Sweep up to {plan.sized_for}, or add --resize, which relaunches them as "
            f"`orch down` and `orch up` with --conc {highest} would.",
        )
    workload_of(sweep).refuse_unfit(plan, here=here)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = -(-highest // (sweep.processes or 1)) + _SPARE_FILES
    if hard < needed and here and not sweep.client_host:
        raise RunError.of(
            "file-limit",
            f"concurrency {highest} needs {needed} open files, and the hard limit is {hard}",
            "Have it raised (nofile in /etc/security/limits.conf), or raise --processes.",
        )


def refuse_other_sweep(folder: RunFolder, sweep: Sweep) -> None:
    """Raises if the folder's points were measured in another way. It needs no node."""
    points = folder.read_points() if folder.has_run else []
    if not points:
        return
    if other_methods := {point.method for point in points} - {METHOD_VERSION}:
        raise InputError.of(
            "other-run",
            f"{folder.path} holds points of measuring method {min(other_methods)}, and this orch "
            f"uses method {METHOD_VERSION}, so new points would not be comparable with them",
            "Measure again into a new folder, or resume with the orch that began this run.",
        )
    if any(_has_older_tpot(point) for point in points):
        _refuse(
            folder, ["its answers were held back, and an older orch timed their TPOT otherwise"]
        )
    fixed = Tag.WORKLOAD | Tag.METHOD | Tag.JUDGING
    earlier = folder.read_run().sweep
    ours, theirs = (mask_sweep(each, ()).values_tagged(fixed) for each in (sweep, earlier))
    if is_masked_form(earlier.aiperf_args, sweep.aiperf_args):
        ours.pop("aiperf_args", None)
    if sweep.kind != earlier.kind:
        _refuse(folder, [f"its workload was {earlier.workload}"])
    _refuse(folder, [f"sweep.{k} was {theirs[k]}" for k in ours if ours[k] != theirs[k]])
    if sweep.dataset and points[0].dataset_digest != dataset_of(sweep).digest:
        _refuse(folder, [f"{sweep.dataset} had other rows"])
    if sweep.trace and points[0].trace_digest not in (None, trace_digest(sweep.trace)):
        _refuse(folder, [f"{sweep.trace} had other sessions"])


def _has_older_tpot(point: Point) -> bool:
    """Whether its TPOT counts the tokens that arrived together with many answers' first chunk."""
    return point.bundled is None and (point.held or 0) > NOTED_CLUMPED_FRACTION * point.completed


def refuse_other_run(folder: RunFolder, run: RunRecord) -> None:
    """Raises if the folder's results are of another sweep, launch or server. Hosts may differ."""
    if not has_results_to_keep(folder):
        return
    earlier = folder.read_run()
    keys = ("model", "simulated") if earlier.plan and run.plan else ("model", "simulated", "url")
    changed = [
        f"{k} was {getattr(earlier, k)}" for k in keys if getattr(earlier, k) != getattr(run, k)
    ]
    if bool(earlier.plan) != bool(run.plan):
        changed.append(f"orch had {'' if earlier.plan else 'not '}started its servers")
    elif earlier.plan and run.plan and not changed:
        refuse_other_launch(folder, earlier.plan, run.plan)
    for name, now in run.software.items():
        if {now, then := earlier.software[name]}.isdisjoint({None, "unknown"}) and now != then:
            changed.append(f"the {name} was {then}, and is {now}")
    _refuse(folder, changed)
    refuse_other_sweep(folder, run.sweep)  # it comes last, as a launch may change its defaults


def refuse_other_launch(folder: RunFolder, earlier: Plan, plan: Plan) -> None:
    if found := launch_differences(earlier, plan):
        named = ", ".join(f"{each.role} {each}" for each in found[:_NAMED_SETTINGS])
        more = f"see `orch diff {folder.path} TOPOLOGY`"
        _refuse(folder, [f"the servers had other settings ({named}; {more})"])


def has_results_to_keep(folder: RunFolder) -> bool:
    """Whether the folder has points or a passed evaluation. A failed one is run again."""
    accuracy = folder.read_accuracy()
    return folder.has_run and bool(folder.read_points() or (accuracy and accuracy.passed))


def _refuse(folder: RunFolder, changed: list[str]) -> None:
    if changed:
        message = f"{folder.path} holds another run: {'; '.join(changed)}"
        raise InputError.of("other-run", message, "Repeat its options, or name a new folder.")
