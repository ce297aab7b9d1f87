"""Has one worker write profiler traces, and brings them from its nodes and containers."""

import base64
import contextlib
import gzip
import re
import secrets
import shlex
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from orchestrator.adapters.engines.base import ProfileRequest
from orchestrator.deploy.fleet.http import HttpError
from orchestrator.deploy.fleet.launches import container_of, process_id
from orchestrator.deploy.live import LiveDeployment
from orchestrator.progress.tasks import for_each
from orchestrator.results.store.files import write_file
from orchestrator.spec.diagnostics import Diagnostic, InputError, RunError, suggest
from orchestrator.spec.plan import Plan, Worker

UNCOUNTED_SECONDS = 1  # An engine that cannot count steps is profiled for so long.
WRITING_SECONDS = 900
POLL_SECONDS = 0.5
_QUIET_SECONDS = 120  # A GPU whose trace has not appeared so long after the last will write none.
CHUNK_BYTES = 4 << 20
_USUAL_FOLDER = "/tmp/orch-traces"
# vLLM's API server writes one too, which has no kernel.
_TRACE = re.compile(r"(?!.*async_llm).*\.trace\.json(\.gz)?")

# Each takes the folder as its last word. A container may have no Python.
_LIST = """! [ -d "$1" ] || find "$1" -type f -name '*.trace.json*' -printf '%s %P\\n'"""
_READ = 'tail -c "+$2" "$4/$1" | head -c "$3" | base64 -w 0'
_REMOVE = 'rm -f -- "$2/$1"'
_REMOVE_FOLDER = 'rm -f -- "$1"/*.trace.json*; rmdir -- "$1" 2>/dev/null || true'


class _File(NamedTuple):
    rank: str  # the name of a process that sees it
    size: int


class Profiler:
    """Making one raises InputError if the worker cannot be profiled as it was started."""

    def __init__(self, live: LiveDeployment, wanted: str | None, steps: int) -> None:
        self._live, self._probes = live, live.probes
        self.worker = _chosen(live.plan, wanted)
        self._own_folder = f"{_USUAL_FOLDER}-{secrets.token_hex(6)}"
        self._how, self._is_running = self._capture(steps), False

    def _capture(self, steps: int) -> ProfileRequest:
        engine, group = self._probes.engine, self.worker.group
        how = engine.profile_request(group, steps, self._own_folder)
        if not (how and self._probes.frontend.profiler_path("start")):
            message = f"orch cannot profile {engine.title} behind {self._live.plan.frontend}"
            remedy = "`orch kernels` reads a trace that was captured in any other way."
            raise InputError.of("no-profiler", message, remedy)
        if isinstance(how, str):
            option = shlex.quote(f"{group.role}.{how.replace(self._own_folder, _USUAL_FOLDER)}")
            message = f"{engine.title} has a profiler only if it is started with one"
            raise InputError.of("no-profiler", message, f"Repeat `orch up` with: --set {option}")
        return how

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Even after an interrupt, no profiler is left running and no folder of orch's is left."""
        with self._live.reporter.uninterrupted(), contextlib.suppress(RunError):
            self._stop()
            for rank in self.worker.ranks if self._how.folder == self._own_folder else ():
                self._run(rank.name, _REMOVE_FOLDER)
            self._expect_traces(None, set())

    def capture(self, to: Path, load_has_ended: threading.Event) -> list[Path]:
        earlier, how = set(self._listed()), self._how
        if how.folder in (self._own_folder, _USUAL_FOLDER):  # Any other folder is the user's.
            self._expect_traces(how.folder, earlier)
        self._is_running = True
        self._tell("start", how.body)
        deadline = time.monotonic() + (WRITING_SECONDS if how.counts_steps else UNCOUNTED_SECONDS)
        while not (has_written := bool(self._listed().keys() - earlier)):
            if time.monotonic() > deadline or load_has_ended.wait(POLL_SECONDS):
                break
        self._is_running = how.is_reset_by_stop or not has_written
        self._stop()
        name, expected = (
            self.worker.leader.name,
            1 if self._live.record.simulated else self.worker.group.gpus,
        )
        taken, remedy = self._collect(earlier, expected, to), f"See `orch logs {name}`."
        if not taken:
            raise RunError.of("no-trace", f"{name} wrote no whole trace in {how.folder}", remedy)
        if len(taken) < expected:
            message = f"only {len(taken)} of {name}'s {expected} GPUs gave a whole trace"
            self._live.reporter.report([Diagnostic("warning", "traces-missing", message, remedy)])
        return taken

    def _expect_traces(self, folder: str | None, earlier: set[str]) -> None:
        """Tells the nodes what to remove when the worker stops, in case this command is killed."""
        for rank in self.worker.ranks:
            self._live.fleet[rank.host].call(
                "expect_traces",
                process=process_id(self._live.record, rank),
                folder=folder,
                earlier=sorted(earlier),
            )

    def _collect(self, earlier: set[str], expected: int, to: Path) -> list[Path]:
        """A file is tried once it has stopped growing, and is kept if it reads to its end."""
        taken: list[Path] = []
        before: dict[str, _File] = {}
        tried: set[tuple[str, _File]] = set()
        changed_at = time.monotonic()
        while len(taken) < expected and time.monotonic() - changed_at < _QUIET_SECONDS:
            now = {name: found for name, found in self._listed().items() if name not in earlier}
            for name, file in (now.items() & before.items()) - tried:
                tried.add((name, file))
                write_file(path := to / re.sub(r"[^\w.-]", "_", name), self._chunks(name, file))
                if _is_whole(path):
                    taken.append(path)
                    self._run(file.rank, _REMOVE, name)
                else:
                    path.unlink()
            changed_at, before = changed_at if now == before else time.monotonic(), now
            time.sleep(POLL_SECONDS)
        return sorted(taken)

    def _stop(self) -> None:
        if self._is_running:
            self._is_running = False
            with contextlib.suppress(RunError):  # It may have stopped by itself just now.
                self._tell("stop", {})

    def _tell(self, action: str, body: object) -> None:
        """Each of a worker's API servers has a profiler of its own."""
        path = str(self._probes.frontend.profiler_path(action))

        def tell(name: str) -> None:
            try:
                status, text = self._probes.ask(
                    self._live.plan.by_name[name], path, WRITING_SECONDS, body
                )
            except HttpError as error:
                status, text = 0, str(error)
            if status != 200:
                message = f"{name} did not {action} its profiler: {text[:200] or f'HTTP {status}'}"
                raise RunError.of("no-trace", message, f"See `orch logs {name}`.")

        for_each(tell, [server.name for server in self.worker.servers])

    def _listed(self) -> dict[str, _File]:
        """Nodes may share the folder, so a name counts once."""
        lines = (
            (r.name, line)
            for r in self.worker.ranks
            for line in self._run(r.name, _LIST).splitlines()
        )
        found = {
            line.partition(" ")[2]: _File(rank, int(line.partition(" ")[0])) for rank, line in lines
        }
        return {name: file for name, file in found.items() if _TRACE.fullmatch(name)}

    def _chunks(self, name: str, file: _File) -> Iterator[bytes]:
        for offset in range(0, file.size, CHUNK_BYTES):
            yield base64.b64decode(
                self._run(file.rank, _READ, name, str(offset + 1), str(CHUNK_BYTES))
            )

    def _run(self, rank: str, script: str, *words: str) -> str:
        record, process = self._live.record, self._live.plan.by_name[rank]
        printed: str = self._live.fleet[process.host].call(
            "beside",
            process=process_id(record, process),
            container=container_of(record, process),
            folder=self._how.folder,
            argv=["sh", "-c", script, "sh", *words],
        )
        return printed


def _chosen(plan: Plan, wanted: str | None) -> Worker:
    """A role stands for its first worker. With no name, it is the role that makes the answers."""
    names = {w.group.role: w for w in reversed(plan.workers)} | {
        w.leader.name: w for w in plan.workers
    }
    if (name := wanted or plan.groups[-1].role) not in names:
        remedy = suggest(name, names) or f"Name one of: {', '.join(sorted(names))}."
        raise InputError.of("bad-value", f'"{name}" is neither a role nor a worker', remedy)
    return names[name]


def _is_whole(path: Path) -> bool:
    last = b""
    with contextlib.suppress(EOFError, OSError, zlib.error):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            while data := file.read(CHUNK_BYTES):
                last = data.rstrip() or last
        return last.endswith(b"}")
    return False
