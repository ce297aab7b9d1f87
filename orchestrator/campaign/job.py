"""A SLURM job that runs `orch run` or `orch tune`."""

import contextlib
import functools
import json
import operator
import os
import re
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.deploy.allocations.slurm import (
    SlurmctldDownError,
    ask_slurm,
    has_finished,
    job_facts,
    job_facts_from_accounting,
)
from orchestrator.progress.reporter import Reporter
from orchestrator.results.store.files import encode_document, read_document
from orchestrator.spec.assets import render_template
from orchestrator.spec.diagnostics import InputError, Origin, RunError
from orchestrator.spec.filesystem import safe_file_name
from orchestrator.spec.loading.files import FileCache
from orchestrator.spec.loading.overrides import Override
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.topology import Topology
from orchestrator.spec.secrets.marks import Marker, as_template
from orchestrator.spec.yaml.serialization import deserialize_node

POLL_SECONDS = (0.5, 10)  # the first and the longest pause between questions to SLURM
WARNING_SECONDS = 120
_GPU_DIRECTIVES = re.compile("gres|gpus|.*-per-gpu")


@dataclass(frozen=True)
class _Frozen:
    files: dict[str, Any]


def job_script(
    name: str,
    hosts: Sequence[str],
    cluster: Cluster,
    asked: Mapping[str, str | bool],
    arguments: Sequence[str],
    files: Mapping[str, Any],
    out: Path,
    *,
    simulated: bool,
) -> str:
    """`arguments` are those of `orch`, and `files` are the frozen files that they name.

    `asked` are the topology's directives, which beat the cluster's.
    """
    given = {**cluster.slurm, **asked}
    directives: dict[str, str | bool] = {"job-name": safe_file_name(name), "exclusive": True}
    if not any(key.startswith("mem") for key in given):
        directives["mem"] = "0"  # all of it, which `exclusive` does not imply
    # SLURM may signal a minute early, which would end a short job as it starts.
    if _minutes(str(given.get("time", "60"))) >= 15:
        directives["signal"] = f"B:TERM@{WARNING_SECONDS}"
    directives |= {k: v for k, v in given.items() if not (simulated and _GPU_DIRECTIVES.match(k))}
    if cluster.hosts and "nodelist" not in cluster.slurm:
        directives["nodelist"] = ",".join(hosts)
    if directives.get("segment") == "all":  # All its nodes are to be in one NVLink domain.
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
    frozen = encode_document(_Frozen(dict(files)), indent=-1).decode().strip()
    lines = [_directive(key, value) for key, value in directives.items() if value is not False]
    return render_template(
        "job.sbatch.j2",
        directives=lines,
        folder=Path.cwd(),
        files=frozen,
        command=shlex.join(command),
    )


def topology_directives(specs: Sequence[Topology], pins: Sequence[str]) -> dict[str, str | bool]:
    """The entries of a suite share one job, so they must agree on it."""
    found: dict[str, str | bool] = {"nodelist": ",".join(pins)} if pins else {}
    for name, value in (pair for spec in specs for pair in spec.slurm.items()):
        if found.setdefault(name, value) != value:
            message = f"the job's --{name} is asked to be both {found[name]} and {value}"
            remedy = "Give it once, or submit each --entry by itself."
            raise InputError.of("bad-value", message, remedy, Origin("slurm"))
    return found


def read_frozen_files(path: str | os.PathLike[str]) -> FileCache:
    """Reads what `job_script` has put in the script."""
    frozen = read_document(Path(path), _Frozen, "Submit the job again.").files
    return FileCache({name: deserialize_node(node) for name, node in frozen.items()})


def without_secrets(
    changes: Sequence[Override], env: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Gives options that read each secret from the environment, and `env` with those added."""
    marker, options = Marker({**os.environ, **env}), []
    for change in changes:
        texts = list(change.node.texts())
        marked = marker.in_data("", change.node.literal())
        if marked == change.node.literal():
            options.append(change.option)
            continue
        path, key = texts[0][0], change.option.removeprefix("--set=").partition("=")[0]
        if len(texts) > 1 or ".".join(map(str, path)) != key.strip():
            message = f"the option for {key} would put a secret in the job's script"
            remedy = "Export it, and write !env NAME in its place."
            raise InputError.of("bad-value", message, remedy)
        template = as_template(functools.reduce(operator.getitem, path, marked))
        is_name = template.isidentifier()
        options.append(f"--set={key}=!env {template if is_name else json.dumps(template)}")
    return options, {**env, **marker.secrets}


def log_name(job: object) -> str:
    return f"slurm-{job}.log"


def _directive(name: str, value: str | bool) -> str:
    if isinstance(value, bool):
        return f"--{name}"
    if not value.isprintable():  # the rest of it would be a line of the script
        message = f"the job's --{name} cannot be {value!r}, which has a control character"
        raise InputError.of("bad-value", message, "Use a name or a folder that has none.")
    # sbatch splits these lines itself: it knows quotes and backslashes, and expands nothing.
    is_plain = re.fullmatch(r"[\w@%+=:,./\[\]-]+", value)
    return (
        f"--{name}={value}"
        if is_plain
        else '--{}="{}"'.format(name, re.sub(r'(["\\])', r"\\\1", value))
    )


def _minutes(limit: str) -> float:
    """Reads M, M:S or H:M:S, or with days, D-H, D-H:M or D-H:M:S."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(:\d+)?", limit, re.ASCII)):
        return float("inf")
    days, first, second = (int(part or 0) for part in found.groups()[:3])
    return (days * 24 + first) * 60 + second if found[1] or found[4] else first


def submit(script: str, env: Mapping[str, str], out: Path) -> int:
    answer = ask_slurm(["sbatch", "--parsable"], script, env)
    job = int(re.findall(r"^\d+", answer, re.MULTILINE)[-1])
    with contextlib.suppress(OSError):
        (out / log_name(job)).touch()  # it shows whose folder this is, while the job waits
    return job


def refuse_queued(out: Path) -> None:
    for job in (log.stem.partition("-")[2] for log in out.glob(log_name("[0-9]*"))):
        if job.isdecimal() and not has_finished(job_facts(int(job))):
            remedy = f"Name another folder, or run `scancel {job}`."
            raise InputError.of("bad-out", f"job {job} is to write its results into {out}", remedy)


def follow(job: int, out: Path, reporter: Reporter) -> int:
    """Shows the job's output as it comes, and returns the run's exit code."""
    shown, state, pause = 0, "", POLL_SECONDS[0]
    while True:
        try:
            facts = job_facts(job) or job_facts_from_accounting(job)
        except SlurmctldDownError:
            facts = {"JobState": "out of sight until slurmctld answers again"}
        if (now := facts.get("JobState", "gone").lower()) != state:
            reason = facts.get("Reason", "None").replace("None", "just submitted")
            reporter.say(
                f"Job {job} is {(state := now)}" + (f" ({reason})" if now == "pending" else "")
            )
        if (log := out / log_name(job)).exists():
            with log.open("rb") as file:
                file.seek(shown)
                lines = file.read().rpartition(b"\n")
            shown += len(lines[0] + lines[1])
            if lines[1]:
                reporter.say(lines[0].decode(errors="replace"))
        if has_finished(facts):
            break
        reporter.cancel.raise_if_cancelled()
        time.sleep(pause)
        pause = min(pause * 1.05, POLL_SECONDS[1])
    if not facts:
        message = f"job {job} has ended, and SLURM no longer knows how"
        raise RunError.of("job-ended", message, f"See the end of {log}.")
    code = int(facts.get("ExitCode", "1:0").partition(":")[0])
    if state not in ("completed", "failed") or (state == "failed" and not code):
        remedy = (
            f"Finished points are kept. To measure the rest, submit it with --out {out} --resume."
        )
        raise RunError.of("job-ended", f"job {job} ended early: {state}", remedy)
    return code
