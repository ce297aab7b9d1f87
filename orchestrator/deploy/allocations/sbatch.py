"""Asks SLURM for a new allocation: writes, submits and follows a batch job that runs orch.

Inside that job, orch finds itself in a `SlurmAllocation`.
"""

import contextlib
import re
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.deploy.allocations.slurm import (
    SlurmctldDownError,
    ask_slurm,
    has_finished,
    job_facts,
    job_facts_from_accounting,
)
from orchestrator.progress.reporter import Reporter
from orchestrator.spec.assets import render_template
from orchestrator.spec.diagnostics import InputError, Origin, RunError
from orchestrator.spec.filesystem import safe_file_name
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.topology import Topology

# The pause between two questions to SLURM grows from the first of these to the second.
FIRST_POLL_SECONDS = 0.5
LONGEST_POLL_SECONDS = 10
WARNING_SECONDS = 120  # SLURM sends orch SIGTERM this long before the job's time limit.
_GPU_DIRECTIVES = re.compile("gres|gpus|.*-per-gpu")

# sbatch's long options, by name. True is an option with no value, and False leaves it out.
Directives = Mapping[str, str | bool]


def job_script(
    name: str,
    hosts: Sequence[str],
    cluster: Cluster,
    from_topologies: Directives,
    arguments: Sequence[str],
    frozen_files: str,
    out: Path,
    *,
    simulated: bool,
) -> str:
    """Return an sbatch script that runs `orch` with these arguments on `len(hosts)` nodes.

    The results go into the folder `out`. `frozen_files` is a one-line copy of the user's files,
    which the job reads in their place. The topologies' directives override the cluster file's.
    """
    requested = {**cluster.slurm, **from_topologies}
    directives = _default_directives(name, requested)
    for key, value in requested.items():
        if not (simulated and _GPU_DIRECTIVES.match(key)):
            directives[key] = value
    if cluster.hosts and "nodelist" not in cluster.slurm:
        directives["nodelist"] = ",".join(hosts)
    if directives.get("segment") == "all":  # All of the job's nodes are to share one NVLink domain.
        directives["segment"] = str(len(hosts))
    directives |= {
        "nodes": str(len(hosts)),
        "ntasks-per-node": "1",
        "output": f"{str(out).replace('%', '%%')}/{log_name('%j')}",
        "open-mode": "append",
    }
    command = [sys.executable, "-P", "-m", "orchestrator", *arguments]
    # With --resume, a job that is requeued or submitted again carries on.
    command += ["--transport", "slurm", "--out", str(out), "--resume"]
    command += ["--frozen-files", "/dev/fd/3"]
    return render_template(
        "job.sbatch.j2",
        directives=[_option(key, value) for key, value in directives.items() if value is not False],
        folder=Path.cwd(),
        files=frozen_files,
        command=shlex.join(command),
    )


def topology_directives(topologies: Sequence[Topology], pinned_hosts: Sequence[str]) -> Directives:
    """Merge the sbatch directives of a suite's topologies, or raise InputError if they disagree.

    The hosts that the topologies name become the job's node list.
    """
    merged: dict[str, str | bool] = {"nodelist": ",".join(pinned_hosts)} if pinned_hosts else {}
    for topology in topologies:
        for name, value in topology.slurm.items():
            if merged.setdefault(name, value) != value:
                message = f"the job's --{name} is set to both {merged[name]} and {value}"
                remedy = "Set it to one value, or submit each --entry by itself."
                raise InputError.of("bad-value", message, remedy, Origin("slurm"))
    return merged


def submit(script: str, env: Mapping[str, str], out: Path) -> int:
    """Submit a script to sbatch with these extra variables, and return the job's number."""
    output = ask_slurm(["sbatch", "--parsable"], script, env)
    job = int(re.findall(r"^\d+", output, re.MULTILINE)[-1])
    with contextlib.suppress(OSError):
        (out / log_name(job)).touch()  # While the job waits, this shows that the folder is taken.
    return job


def refuse_queued(out: Path) -> None:
    """Raise InputError if a job that is queued or running will write its results into `out`."""
    for log in out.glob(log_name("[0-9]*")):
        job = log.stem.partition("-")[2]
        if job.isdecimal() and not has_finished(job_facts(int(job))):
            remedy = f"Name another folder, or run `scancel {job}`."
            raise InputError.of(
                "bad-out",
                f"job {job} is queued or running, and writes its results into {out}",
                remedy,
            )


def follow(job: int, out: Path, reporter: Reporter) -> int:
    """Show a job's state and output until the job ends, and return the exit code of its orch.

    Raise RunError if SLURM ended the job early.
    """
    log = out / log_name(job)
    shown_bytes = 0
    shown_state = ""
    pause = FIRST_POLL_SECONDS
    while True:
        try:
            facts = job_facts(job) or job_facts_from_accounting(job)
        except SlurmctldDownError:
            facts = {"JobState": "in an unknown state until slurmctld answers again"}
        state = facts.get("JobState", "gone").lower()
        if state != shown_state:
            shown_state = state
            reason = facts.get("Reason", "None").replace("None", "just submitted")
            detail = f" ({reason})" if state == "pending" else ""
            reporter.say(f"Job {job} is {state}{detail}")
        if new_lines := _whole_lines_after(log, shown_bytes):
            shown_bytes += len(new_lines)
            reporter.say(new_lines.removesuffix(b"\n").decode(errors="replace"))
        if has_finished(facts):
            return _exit_code(job, facts, out)
        reporter.cancel.raise_if_cancelled()
        time.sleep(pause)
        pause = min(pause * 1.05, LONGEST_POLL_SECONDS)


def log_name(job: int | str) -> str:
    """Return the name of the file, in the results folder, that gets a SLURM job's output."""
    return f"slurm-{job}.log"


def _default_directives(name: str, requested: Directives) -> dict[str, str | bool]:
    directives: dict[str, str | bool] = {"job-name": safe_file_name(name), "exclusive": True}
    if not any(key.startswith("mem") for key in requested):
        directives["mem"] = "0"  # This asks for all the memory, which `exclusive` does not imply.
    # SLURM may send the signal a minute early, which would end a short job as it starts.
    if _minutes(str(requested.get("time", "60"))) >= 15:
        directives["signal"] = f"B:TERM@{WARNING_SECONDS}"
    return directives


def _option(name: str, value: str | bool) -> str:
    """Return one directive as the option on an #SBATCH line, quoted as sbatch needs it."""
    if isinstance(value, bool):
        return f"--{name}"
    if not value.isprintable():  # Whatever followed a newline would be a line of the script.
        message = f"the job's --{name} cannot be {value!r}, which has a control character"
        raise InputError.of("bad-value", message, "Use a name or a folder that has none.")
    if re.fullmatch(r"[\w@%+=:,./\[\]-]+", value):
        return f"--{name}={value}"
    # sbatch splits these lines itself. It knows quotes and backslashes, and expands nothing.
    escaped = re.sub(r'(["\\])', r"\\\1", value)
    return f'--{name}="{escaped}"'


def _minutes(limit: str) -> float:
    """Return the whole minutes in a SLURM time limit, or infinity for a word such as UNLIMITED.

    The forms are M, M:S and H:M:S or, with days, D-H, D-H:M and D-H:M:S.
    """
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(:\d+)?", limit, re.ASCII)
    if not match:
        return float("inf")
    days, first, second, third = match.groups()
    if not (days or third):
        return int(first)
    return (int(days or 0) * 24 + int(first)) * 60 + int(second or 0)


def _whole_lines_after(log: Path, offset: int) -> bytes:
    """Return a file's bytes from this offset to its last newline. A missing file reads as empty."""
    if not log.exists():
        return b""
    with log.open("rb") as file:
        file.seek(offset)
        lines, newline, _ = file.read().rpartition(b"\n")
    return lines + newline


def _exit_code(job: int, facts: Mapping[str, str], out: Path) -> int:
    """Return the exit code of the `orch` command in a finished SLURM job, given SLURM's `facts`.

    Raise RunError if SLURM ended the job early, or has forgotten it.
    """
    if not facts:
        message = f"job {job} has ended, and SLURM no longer has its exit status"
        raise RunError.of("job-ended", message, f"See the end of {out / log_name(job)}.")
    state = facts["JobState"].lower()
    code = int(facts.get("ExitCode", "1:0").partition(":")[0])
    if state == "completed" or (state == "failed" and code):
        return code
    remedy = f"Finished points are kept. To measure the rest, submit it with --out {out} --resume."
    raise RunError.of("job-ended", f"job {job} ended early: {state}", remedy)
