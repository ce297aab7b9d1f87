"""Checks each image, and what is in it. This takes longer, and may need a pull first."""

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
from orchestrator.deploy.doctor.findings import Check, Findings, Surveys, gathered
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
# Docker and Podman, then Apptainer, then Pyxis say so when a container does not start.
_NO_CONTAINER = re.compile(r"^(docker: |Error: |FATAL:|ERROR  : |.*error: pyxis: ).*", re.MULTILINE)


@dataclass(frozen=True)
class Contents:
    """What a worker must find where it runs."""

    modules: Mapping[str, str]  # the setting that needs each
    folder: str | None
    devices: Sequence[str]
    files: Sequence[str] = ()  # those that its flags name


class SoftwareExamination:
    def __init__(self, record: DeploymentRecord, starting: Sequence[Process]) -> None:
        self._record, self._plan, self._starting = record, record.plan, starting
        self._frontend = frontend_of(record.plan)
        self._secrets = secrets_of(record.plan)
        self._digests: dict[str, dict[str, str]] = defaultdict(dict)  # by image, then by host

    def of(self, fleet: Fleet, surveys: Surveys) -> Findings:
        """Of several checks with one name on a host, the worst comes last."""
        findings = gathered(fleet, surveys, self._node)
        for image, digests in self._digests.items():
            usual = Counter(filter(None, map(digests.get, findings))).most_common(1)[0][0]
            for host, digest in digests.items():
                message = f"its {image} is {digest}, and other hosts have {usual}"
                findings[host].insert(
                    0,
                    Check("image", "ok", digest)
                    if digest == usual
                    else Check("image", "failed", message, "Pull it again on each."),
                )
        return {
            host: sorted(dict.fromkeys(checks), key=lambda check: _SEVERITY.index(check.status))
            for host, checks in findings.items()
        }

    def _node(self, node: Node) -> Iterator[Check]:
        owners = {p.owner: p for p in self._starting if p.host == node.host}
        for runtime in runtimes_on(self._record, node.host):
            if absence := list(self._absence(node, runtime)):
                yield from absence
                continue
            if runtime.inspect_image() and node.host not in self._digests.get(runtime.image, ()):
                yield Check("image", "not run", "it has no digest to compare")
            for process in owners.values():
                own = runtime_of(self._record, process)
                if (own.image, own.setup) == (runtime.image, runtime.setup):
                    yield from _before_setup(runtime, self._process(node, process))

    def _absence(self, node: Node, runtime: Runtime) -> Iterator[Check]:
        """Yields nothing if the image is there, and then notes its digest."""
        if not (inspect := runtime.inspect_image()):
            return
        status, output = node.call("run", argv=inspect)
        if status and not runtime.pull_image(node.host):
            yield Check("image", "failed", f"there is no {runtime.image}", "Check image.")
        elif status:
            yield Check(
                "image", "not run", f"{runtime.image} is not there yet", "`orch up` pulls it."
            )
            yield Check("engine", "not run", "there is no image to parse the flags with")
        elif digest := digest_in(output):
            self._digests[runtime.image][node.host] = digest

    def _process(self, node: Node, process: Process) -> Iterator[Check]:
        for needed in needed_programs(self._record, process):
            if needed.is_on_node:
                yield needed.judged(*node.call("run", argv=needed.trial))
            else:
                yield needed.judged(*self._try(node, process, needed.trial))
        if self._record.simulated or process.kind == "service":
            return
        is_rank, frontend = process.kind == "rank", self._frontend
        for package, argv in (
            frontend.rank_parser_commands(process)
            if is_rank
            else [frontend.parser_command(process)]
        ):
            answer = self._try(node, process, argv)
            yield (parsed := judge_engine(process.name.partition(".")[0], *answer, package))
            if not is_rank or "cannot start" in parsed.detail:
                return
        wanted = self._contents(process)
        if any((asked := asdict(wanted)).values()):
            question = json.dumps(asked)
            program = Path(inside.__file__).read_text(encoding="utf-8")
            output = self._try(
                node, process, (self._record.cluster.python, "-c", program, question)
            )[1]
            place = process.image if self._plan.container != "none" else self._record.cluster.python
            yield from judge_contents(str(place), wanted, output)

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

    def _try(self, node: Node, process: Process, argv: tuple[str, ...]) -> tuple[int, str]:
        """Runs a command with the process's own image, mounts, devices and variables."""
        runtime = runtime_of(self._record, process)
        # A launch would repeat a set-up that is not kept, and fail just as soon on a bad flag.
        setup = runtime.setup if runtime.keeps_setup else ""
        trial = replace(process, argv=argv, wrapped=0, setup=setup, spans=(), files={}, folders=())
        launch = launch_of(self._record, trial, f"{process.name}-check")
        seconds = SETUP_SECONDS if setup else TRY_SECONDS
        status, output = node.call(
            "try_launch", seconds + 90, launch=asdict(launch), seconds=seconds
        )
        text = mask("\n".join(plain_lines(output)).strip(), self._secrets)
        return status, mask_message(self._plan, text) if status else text


def _before_setup(runtime: Runtime, checks: Iterable[Check]) -> Iterator[Check]:
    """What is missing from an image may be just what its set-up script installs."""
    for check in checks:
        if check.status == "ok" or runtime.keeps_setup or not runtime.setup:
            yield check
        else:
            yield Check(check.check, "not run", "that has to wait for the set-up script")


def judge_engine(name: str, status: int, output: str, package: str) -> Check:
    """`status` and `output` are those of the engine's own parser, given the process's flags."""
    lines = output.splitlines() or [f"exit status {status}"]
    last = next((line for line in lines if status == 2 and "error:" in line), lines[-1])[-400:]
    if status == 0:
        return Check("engine", "ok", "accepts the flags")
    if SETUP_FAILED in output:
        return Check("engine", "failed", " ".join(lines[-2:])[-400:], "Check setup.")
    if status == 2 and "error:" in last:
        also = f" and frontend.version that of {package}," * (package in FRONTENDS)
        remedy = f"Make engine_version that of the installed engine,{also} or remove the flag."
        return Check("engine", "failed", f"it refuses {name}'s flags: {last}", remedy)
    if (
        f"No module named '{package}'" in last
        or "executable file not found" in output
        or status == 127
    ):
        remedy = "Check image, or set python in the cluster file to the interpreter that has it."
        return Check("engine", "failed", f"{name} cannot start: {last}", remedy)
    said = _NO_CONTAINER.search(output)
    # Pyxis and Apptainer's starter exit with 1, as an engine does, so only their words tell.
    if said and (status in (125, 126, 255) or re.search("pyxis|^ERROR  :", said[0])):
        remedy = "Check image, and the container's keys in the cluster file."
        return Check("engine", "failed", f"{name} cannot start: {said[0][-400:]}", remedy)
    return Check("engine", "not run", f"{name}'s flags were not parsed: {last}")


def judge_contents(place: str, wanted: Contents, output: str) -> Iterator[Check]:
    """`output` is what `inside` printed in `place`, which is an image or an interpreter."""
    noise, _, answer = output.partition(inside.PREFIX)
    if not answer.startswith("{"):
        last = output.rpartition("\n")[2][-400:]
        yield Check("contents", "not run", f"nothing could be asked of {place}: {last}")
        return
    found = json.JSONDecoder().raw_decode(answer)[0]
    problems = [
        (
            f"{place} has no module {name}, which {wanted.modules[name]} needs",
            "Use an image or a python that has it, or change that setting.",
        )
        for name in found["modules"]
    ]
    remedy = "Put it on every node, and under mounts if the worker has a container."
    problems += [(f"the worker cannot read {file}", remedy) for file in found["files"]]
    if files := found["model"]:
        more = f" and {len(files) - 1} more" if files[1:] else ""
        remedy = "Add what a link leads to under mounts, or let the container's user read it."
        problems.append((f"the container cannot read {files[0]}{more}", remedy))
    if found["verbs"]:
        warnings = re.findall(r"^libibverbs: (?:Warning: )?(.*)", noise, re.MULTILINE)
        remedy = (
            "It needs /dev/infiniband, and a provider library that suits the host's driver. In a "
            "container, add the host's libibverbs.so.1, that library and /etc/libibverbs.d to "
            'mounts. To go without RDMA, set "rdma_devices: []".'
        )
        problems.append(
            ("; ".join([f"libibverbs in {place} {found['verbs']}", *warnings[:1]]), remedy)
        )
    yield from (Check("contents", "failed", *problem) for problem in problems)
    if files is None:
        yield Check("contents", "not run", f"the container shows no {wanted.folder} to read")
    elif not problems:
        yield Check("contents", "ok", "has all that the worker needs")


def digest_in(output: str) -> str | None:
    found = re.search(r"(sha256:)?([0-9a-f]{64})", output)
    return f"sha256:{found[2]}" if found else None
