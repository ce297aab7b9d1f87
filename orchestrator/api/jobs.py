"""Queues a whole run as a SLURM job."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from orchestrator.api.arguments import (
    AnyPath,
    InputKeywords,
    OnEvent,
    as_path,
    inputs_from,
    overrides,
    seconds_in,
)
from orchestrator.campaign import job
from orchestrator.campaign.request import RunRequest
from orchestrator.campaign.suite.run import check_entries, require_same_entries
from orchestrator.campaign.suite.schedule import schedule_suite
from orchestrator.campaign.tuning.account import describe_search
from orchestrator.campaign.tuning.topologies import compile_for_tuning
from orchestrator.deploy.allocations import sbatch
from orchestrator.progress.reporter import Reporter
from orchestrator.progress.tasks import CancelToken
from orchestrator.results.store.files import translate_write_errors, write_file
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError, RunError


@dataclass(frozen=True)
class Job:
    id: int | None  # None after a dry run
    folder: Path
    nodes: int
    script: str

    def wait(self, *, on_event: OnEvent | None = None, cancel: CancelToken | None = None) -> int:
        """Sends the job's output as messages, and gives its run's exit code.

        Cancelling ends only the wait.
        """
        if self.id is None:
            raise ValueError("a dry run submits no job")
        return sbatch.follow(self.id, self.folder, Reporter(on_event, cancel or CancelToken()))


def submit(
    topology: AnyPath,
    *,
    sim: bool = False,
    eval: bool = False,
    strict: bool = False,
    preflight: bool = True,
    keep: bool = False,
    out: AnyPath | None = None,
    resume: bool = False,
    nodes: int | None = None,
    tune: bool = False,
    gpus: int | None = None,
    budget: float | str | None = None,
    dry_run: bool = False,
    on_event: OnEvent | None = None,
    **keywords: Unpack[InputKeywords],
) -> Job:
    """Submits a job that does what `run` or `tune` does, with the files as they are now."""
    changes = overrides(keywords.get("set", ()))
    varies = any(change.option.startswith("--vary") for change in changes)
    _refuse_mixed(tune=tune, of_tune=bool(gpus or budget or varies), of_run=eval or keep)
    reporter, inputs = Reporter(on_event), inputs_from(topology, **keywords)
    request = RunRequest(inputs, resume=resume, mode_rule="real-answers" if tune else "as-written")
    suite, cluster = request.with_stored(as_path(out)).load_suite()
    cluster = cluster.for_a_new_job(keep_hosts=bool(inputs.hosts))
    specs = [entry.topology.spec for entry in suite.entries]
    pins = list(dict.fromkeys(host for spec in specs for host in spec.pinned_hosts))
    unnamed = [f"node-{n}" for n in range(nodes - len(pins))] if nodes else []
    offered = cluster.spec.hosts[:nodes] or (pins + unnamed if nodes else [])
    if tune:
        layouts = compile_for_tuning(suite, cluster.on(offered), gpus, strict=strict, here=False)
        reporter.report(layouts.warnings)
        seconds = seconds_in(budget, "--budget")
        reporter.say(describe_search(layouts, seconds))
        needed = nodes or layouts.hosts_needed(cluster)
        hosts = (offered or [*pins, *(f"node-{n}" for n in range(needed))])[:needed]
    else:
        planned = schedule_suite(suite, cluster.on(offered), strict=strict, simulated=sim)
        check_entries(planned, simulated=sim, here=False)
        reporter.report(planned.diagnostics)
        used = planned.hosts
        # Lanes start at fixed places, so the job needs every node up to the last that is used.
        hosts = offered[: max(map(offered.index, used)) + 1] if offered else used

    frozen, env = replace(inputs, overrides=()).serialize()
    options, env = job.without_secrets(changes, env)
    switches = {
        "sim": sim,
        "eval": eval,
        "strict": strict,
        "no-preflight": not preflight,
        "keep": keep,
    }
    arguments = [
        "tune" if tune else "run",
        inputs.topology,
        f"--cluster={inputs.cluster.absolute() if inputs.cluster else 'none'}",
    ]
    arguments += [f"--entry={inputs.entry}"] if inputs.entry else []
    arguments += options
    arguments += [f"--{name}" for name, is_on in switches.items() if is_on]
    arguments += [f"--gpus={layouts.space.max_gpus}"] if tune else []
    arguments += [f"--budget={seconds:.0f}s"] if (seconds := seconds_in(budget, "--budget")) else []

    def job_in(folder: Path) -> Job:
        script = sbatch.job_script(
            suite.name,
            hosts,
            cluster.spec,
            sbatch.topology_directives(specs, pins),
            arguments,
            job.encode_frozen_files(frozen["files"]),
            folder.absolute(),
            simulated=sim,
        )
        return Job(None, folder, len(hosts), script)

    drafted = job_in(as_path(out) or RunFolder.default_path(suite.name))
    if dry_run:
        if env:
            reporter.say(f"Export {', '.join(env)} before you submit this.")
        return drafted
    # It is claimed only for the checks, since the job itself may claim it at once.
    with RunFolder.create(as_path(out), suite.name, resume=resume).claim(
        "submit", resume=resume
    ) as folder:
        if not tune:
            require_same_entries(planned, folder)
        if not resume:
            sbatch.refuse_queued(folder.path)
    queued = job_in(folder.path)
    with translate_write_errors(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)  # for the job's log
    try:
        number = sbatch.submit(queued.script, env, folder.path)
    except RunError:
        folder.remove_if_empty()
        raise
    write_file(folder.job_script, queued.script.encode())
    return replace(queued, id=number)


def _refuse_mixed(*, tune: bool, of_tune: bool, of_run: bool) -> None:
    if of_tune and not tune:
        raise InputError.of(
            "bad-options", "--gpus, --vary and --budget are for a search", "Add --tune."
        )
    if of_run and tune:
        message, remedy = (
            "--eval and --keep do not go with --tune",
            "Evaluate its winner afterwards.",
        )
        raise InputError.of("bad-options", message, remedy)
