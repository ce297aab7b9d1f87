"""Checks each image and the software in it. This is slower than the checks on the nodes."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from orchestrator.adapters.containers import Runtime
from orchestrator.adapters.containers.base import SETUP_FAILED
from orchestrator.adapters.failures.log import plain_lines
from orchestrator.adapters.frontends import FRONTENDS, frontend_of
from orchestrator.deploy.doctor import inside
from orchestrator.deploy.doctor.checks import loads_weights
from orchestrator.deploy.doctor.findings import Check, Findings, Surveys, check_all_nodes
from orchestrator.deploy.doctor.programs import needed_programs
from orchestrator.deploy.fleet import Fleet, Node
from orchestrator.deploy.fleet.launches import launch_of, runtime_of, runtimes_on
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.spec.plan import Key, Process
from orchestrator.spec.plan.secrets import mask, mask_message, secrets_of
from orchestrator.spec.schema.settings import CONFIG_FLAG

TRY_SECONDS = 300
SETUP_SECONDS = 3600
_FLAGS_THAT_NAME_FILES = (CONFIG_FLAG, "chat-template")
_SEVERITY = ("ok", "not run", "warning", "failed")
# How Docker, Podman, Apptainer and Pyxis begin the line that says why a container did not start.
_NO_CONTAINER = re.compile(r"^(docker: |Error: |FATAL:|ERROR  : |.*error: pyxis: ).*", re.MULTILINE)


@dataclass(frozen=True)
class Contents:
    """What a worker must be able to use from inside its container, or on its node."""

    modules: Mapping[str, str]  # Python modules, each with the setting that needs it
    folder: str | None  # the model's folder
    devices: Sequence[str]  # RDMA devices
    files: Sequence[str] = ()  # the files that its flags name


class SoftwareExamination:
    """Checks that the `starting` processes' images are there, and can run those processes."""

    def __init__(self, record: DeploymentRecord, starting: Sequence[Process]) -> None:
        self._record = record
        self._plan = record.plan
        self._starting = starting
        self._frontend = frontend_of(record.plan)
        self._secrets = secrets_of(record.plan)
        self._digests: dict[str, dict[str, str]] = defaultdict(dict)  # by image, then by host

    def of(self, fleet: Fleet, surveys: Surveys) -> Findings:
        """Run the checks on every node, and return the results by host, with the worst last."""
        findings = check_all_nodes(fleet, surveys, self._check_node)
        for image, digests in self._digests.items():
            usual = Counter(filter(None, map(digests.get, findings))).most_common(1)[0][0]
            for host, digest in digests.items():
                check = Check("image", "ok", digest)
                if digest != usual:
                    message = f"its {image} is {digest}, and other hosts have {usual}"
                    check = Check("image", "failed", message, "Pull the image again on every host.")
                findings[host].insert(0, check)
        return {
            host: sorted(dict.fromkeys(checks), key=lambda check: _SEVERITY.index(check.status))
            for host, checks in findings.items()
        }

    def _check_node(self, node: Node) -> Iterator[Check]:
        # One process stands for all those of its role.
        samples = {
            process.owner: process for process in self._starting if process.host == node.host
        }
        for runtime in runtimes_on(self._record, node.host):
            if problems := list(self._check_image(node, runtime)):
                yield from problems
                continue
            if runtime.inspect_image() and node.host not in self._digests.get(runtime.image, ()):
                yield Check("image", "not run", "it has no digest to compare")
            for process in samples.values():
                process_runtime = runtime_of(self._record, process)
                if (process_runtime.image, process_runtime.setup) == (runtime.image, runtime.setup):
                    yield from _excuse_if_setup_pending(runtime, self._check_process(node, process))

    def _check_image(self, node: Node, runtime: Runtime) -> Iterator[Check]:
        """Yield checks that say the image is missing. If it is there, only record its digest."""
        inspect = runtime.inspect_image()
        if not inspect:
            return
        status, output = node.call("run", argv=inspect)
        if status and not runtime.pull_image(node.host):
            yield Check(
                "image",
                "failed",
                f"there is no image {runtime.image}",
                "Check the topology's image key.",
            )
        elif status:
            yield Check(
                "image", "not run", f"{runtime.image} is not there yet", "`orch up` pulls it."
            )
            yield Check("engine", "not run", "there is no image to parse the flags with")
        elif digest := digest_in(output):
            self._digests[runtime.image][node.host] = digest

    def _check_process(self, node: Node, process: Process) -> Iterator[Check]:
        """Check that a process's helper programs exist, and that its own flags are accepted.

        For a worker, also check the modules, files and RDMA devices that it needs.
        """
        for needed in needed_programs(self._record, process):
            if needed.is_on_node:
                yield needed.judge(*node.call("run", argv=needed.test))
            else:
                yield needed.judge(*self._run_as(node, process, needed.test))
        if self._record.simulated or process.kind == "service":
            return
        is_rank = process.kind == "rank"
        if is_rank:
            parsers = self._frontend.rank_parser_commands(process)
        else:
            parsers = [self._frontend.parser_command(process)]
        for package, argv in parsers:
            status, output = self._run_as(node, process, argv)
            check = judge_engine(process.name.partition(".")[0], status, output, package)
            yield check
            if not is_rank or "cannot start" in check.detail:
                return
        yield from self._check_contents(node, process)

    def _check_contents(self, node: Node, rank: Process) -> Iterator[Check]:
        """Check, inside a rank's container, the modules, files and RDMA devices it needs."""
        wanted = self._contents(rank)
        question = asdict(wanted)
        if not any(question.values()):
            return
        python = self._record.cluster.python
        program = Path(inside.__file__).read_text(encoding="utf-8")
        _, output = self._run_as(node, rank, (python, "-c", program, json.dumps(question)))
        place = python if self._plan.container == "none" else str(rank.image)
        yield from judge_contents(place, wanted, output)

    def _contents(self, process: Process) -> Contents:
        plan = self._plan
        group = next(group for group in plan.groups if group.role == process.role)
        is_mounted = plan.container != "none" and plan.model.host_folder
        is_read = is_mounted and loads_weights(plan, process.host)
        crosses_nodes = group.nodes > 1 or (group.role != "server" and len(plan.hosts) > 1)
        named = (group.text(Key("flag", name)) or "" for name in _FLAGS_THAT_NAME_FILES)
        return Contents(
            self._frontend.engine.needed_modules(group),
            plan.model.path if is_read else None,
            self._record.cluster.rdma_devices if crosses_nodes and plan.uses_gpus else [],
            [path for path in named if path.startswith("/")],
        )

    def _run_as(self, node: Node, process: Process, argv: tuple[str, ...]) -> tuple[int, str]:
        """Run a command with the process's own image, mounts, devices and variables.

        Return the exit status and the output, with secrets masked.
        """
        runtime = runtime_of(self._record, process)
        # A set-up script whose effect does not last is skipped. The launch would have to repeat it,
        # and would then fail on a bad flag just as soon as this check.
        setup = runtime.setup if runtime.keeps_setup else ""
        trial = replace(process, argv=argv, wrapped=0, setup=setup, spans=(), files={}, folders=())
        launch = launch_of(self._record, trial, f"{process.name}-check")
        seconds = SETUP_SECONDS if setup else TRY_SECONDS
        status, output = node.call(
            "try_launch", seconds + 90, launch=asdict(launch), seconds=seconds
        )
        text = mask("\n".join(plain_lines(output)).strip(), self._secrets)
        return status, mask_message(self._plan, text) if status else text


def _excuse_if_setup_pending(runtime: Runtime, checks: Iterable[Check]) -> Iterator[Check]:
    """Turn an image's failed checks into "not run" if they ran without its set-up script.

    What is missing from the image may be just what that script installs.
    """
    for check in checks:
        if check.status == "ok" or runtime.keeps_setup or not runtime.setup:
            yield check
        else:
            yield Check(
                check.check, "not run", "it can be checked only after the set-up script has run"
            )


def judge_engine(name: str, status: int, output: str, package: str) -> Check:
    """Judge whether an engine or a router accepts the flags of the process called `name`.

    `status` and `output` come from running only the argument parser of its Python `package`.
    """
    lines = output.splitlines() or [f"exit status {status}"]
    last = next((line for line in lines if status == 2 and "error:" in line), lines[-1])[-400:]
    if status == 0:
        return Check("engine", "ok", "accepts the flags")
    if SETUP_FAILED in output:
        return Check(
            "engine", "failed", " ".join(lines[-2:])[-400:], "Check the topology's setup script."
        )
    if status == 2 and "error:" in last:
        also = f" and frontend.version to that of {package}," if package in FRONTENDS else ""
        remedy = f"Set engine_version to the installed engine's version,{also} or remove the flag."
        return Check("engine", "failed", f"it refuses {name}'s flags: {last}", remedy)
    if (
        f"No module named '{package}'" in last
        or "executable file not found" in output
        or status == 127
    ):
        remedy = (
            "Check the topology's image key, or set python in the cluster file to the "
            "interpreter that has it."
        )
        return Check("engine", "failed", f"{name} cannot start: {last}", remedy)
    refusal = _NO_CONTAINER.search(output)
    # Pyxis and Apptainer's starter exit with 1, as an engine does, so only their messages tell.
    if refusal and (status in (125, 126, 255) or re.search("pyxis|^ERROR  :", refusal[0])):
        remedy = "Check the topology's image key, and the container's keys in the cluster file."
        return Check("engine", "failed", f"{name} cannot start: {refusal[0][-400:]}", remedy)
    return Check("engine", "not run", f"{name}'s flags were not parsed: {last}")


def judge_contents(place: str, wanted: Contents, output: str) -> Iterator[Check]:
    """Judge whether a worker can use the modules, files and RDMA devices that are `wanted`.

    `output` is from the probe script `inside.py`, and `place` names the image or the Python in
    which it ran.
    """
    noise, _, answer = output.partition(inside.PREFIX)
    if not answer.startswith("{"):
        last = output.rpartition("\n")[2][-400:]
        yield Check("contents", "not run", f"the check could not run in {place}: {last}")
        return
    report = json.JSONDecoder().raw_decode(answer)[0]
    problems = [
        (
            f"{place} has no module {name}, which {wanted.modules[name]} needs",
            "Use an image or a python that has it, or change that setting.",
        )
        for name in report["modules"]
    ]
    remedy = "Put it on every node, and under mounts if the worker has a container."
    problems += [(f"the worker cannot read {file}", remedy) for file in report["files"]]
    files = report["model"]
    if files:
        more = f" and {len(files) - 1} more" if files[1:] else ""
        remedy = (
            "If the file is a link, add its target to mounts in the cluster file. Otherwise let "
            "the container's user read it."
        )
        problems.append((f"the container cannot read {files[0]}{more}", remedy))
    if report["verbs"]:
        warnings = re.findall(r"^libibverbs: (?:Warning: )?(.*)", noise, re.MULTILINE)
        remedy = (
            "It needs /dev/infiniband, and a provider library that suits the host's driver. In a "
            "container, add the host's libibverbs.so.1, that library and /etc/libibverbs.d to "
            'mounts. To go without RDMA, set "rdma_devices: []".'
        )
        problems.append(
            ("; ".join([f"libibverbs in {place} {report['verbs']}", *warnings[:1]]), remedy)
        )
    yield from (Check("contents", "failed", *problem) for problem in problems)
    if files is None:
        yield Check("contents", "not run", f"the container shows no {wanted.folder} to read")
    elif not problems:
        yield Check("contents", "ok", "has all that the worker needs")


def digest_in(output: str) -> str | None:
    """Return the sha256 digest in the output of an image's inspection, or None if it has none."""
    match = re.search(r"(sha256:)?([0-9a-f]{64})", output)
    return f"sha256:{match[2]}" if match else None
