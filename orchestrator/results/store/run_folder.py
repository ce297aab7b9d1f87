"""A run's folder, which stands alone: what ran, on what, and what was measured."""

import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import yaml

from orchestrator.compiler.node_facts import facts_of_launch
from orchestrator.results import Accuracy, Point, RunRecord, SuiteRecord
from orchestrator.results.schema.records import AcceptedBaseline, TuneRecord
from orchestrator.results.store.files import (
    encode_document,
    read_document,
    translate_write_errors,
    write_file,
)
from orchestrator.results.store.lock import LockedError, hold_lock
from orchestrator.results.store.migrations import upgrade_plan
from orchestrator.results.store.ownership import add_checksum, is_replaceable, refuse_to_replace
from orchestrator.results.store.series import SeriesFolder
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin, RunError
from orchestrator.spec.filesystem import safe_file_name
from orchestrator.spec.plan.facts import NO_FACTS, NodeFacts
from orchestrator.spec.schema.cluster import Cluster

RESULTS = Path("results")

_RUN, _SUITE, _EVAL, _REQUEST = "run.json", "suite.json", "eval.json", "request.json"
_REPORT, _JOB, _TUNE = "report.html", "job.sbatch", "tune.json"
_ACCEPTED = "accepted.json"
# A copy that was made on macOS has a hidden ._NAME.json beside each file.
_POINTS = "points/[!.]*.json"
_DOCUMENTS = (_RUN, _SUITE, _EVAL, _REQUEST, _REPORT, _JOB)
_INPUTS = ("topology.yaml", "cluster.yaml")
_WRITTEN_BY = {
    "sweep --url": (_RUN,),
    "sweep": (_RUN, *_INPUTS),
    "eval": (_RUN, _EVAL, *_INPUTS),
    "run": (_RUN, _SUITE, _EVAL, _REQUEST, _REPORT, *_INPUTS),
    "tune": (_RUN, _SUITE, _REQUEST, _REPORT, _TUNE),
    "submit": (*_DOCUMENTS, *_INPUTS),
}
_DEEPEST_ENTRY = 16


class RunFolder:
    """Reads and writes the documents, points and logs in one run's folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.report, self.job_script, self.request = path / _REPORT, path / _JOB, path / _REQUEST
        self.topology, self.cluster = (path / name for name in _INPUTS)
        self.logs, self.traces = self.unused_path("logs"), path / "traces"

    @classmethod
    def create(cls, out: Path | None, name: str, *, resume: bool = False) -> Self:
        """Creates `out`, or else a folder in ./results. With `resume` that is the latest one."""
        if resume and not out:
            earlier = map(cls, RESULTS.glob(f"{safe_file_name(name)}-{'[0-9]' * 8}-*"))
            out = max((each.path for each in earlier if each.runs()), default=None)
        try:
            (out or RESULTS).mkdir(parents=True, exist_ok=True)
            return cls(out or _new_folder(cls.default_path(name).name))
        except OSError as error:
            message = f"cannot create {error.filename}: {error.strerror}"
            raise InputError.of("bad-out", message, "Name another folder with --out.") from None

    @staticmethod
    def default_path(name: str) -> Path:
        return RESULTS / f"{safe_file_name(name)}-{time.strftime('%Y%m%d-%H%M%S')}"

    @contextlib.contextmanager
    def claim(self, purpose: str, *, resume: bool = False) -> Iterator[Self]:
        """Keeps other commands out of the folder. If nothing gets written, it is removed again."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.remove_if_empty)
            try:
                stack.enter_context(hold_lock(self.path / ".lock", purpose, str(self.path)))
            except LockedError as error:
                refusals = (replace(found, origin=Origin("--out")) for found in error.diagnostics)
                raise InputError(*refusals) from None
            self.check_writable(purpose, resume=resume)
            yield self

    def check_writable(self, purpose: str, *, resume: bool) -> None:
        """Only `resume` may add to earlier results, and nothing may replace the user's files."""
        if not resume and self.has_results:
            remedy = "Name a new folder, or add --resume to measure what is missing."
            message = f"{self.path} already holds results"
            raise InputError.of("bad-out", message, remedy, Origin("--out"))
        # A run that is resumed leaves edited inputs as they are.
        left = _INPUTS if resume and self.has_run else ()
        refuse_to_replace(self.path / name for name in _WRITTEN_BY[purpose] if name not in left)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()
            if self.path.parent == RESULTS:
                RESULTS.rmdir()

    def entry(self, path: Sequence[str]) -> "RunFolder":
        """The folder of a suite's entry, which is a run's folder like any other."""
        own = (*_DOCUMENTS, "export", "points")
        names = (safe_file_name(f"{part} entry" if part in own else part) for part in path)
        return RunFolder(self.path.joinpath(*names))

    def series(self, point_name: str) -> SeriesFolder:
        return SeriesFolder(self.path / "series" / point_name)

    def runs(self, depth: int = _DEEPEST_ENTRY) -> list["RunFolder"]:
        """This folder if it is a run's, or else the folders of the runs below it."""
        if self.has_run or not depth:
            return [self] if self.has_run else []
        below = sorted(path for path in self.path.glob("[!.]*") if os.path.isdir(path))
        return [run for path in below for run in RunFolder(path).runs(depth - 1)]

    # ---- Reading

    @property
    def has_run(self) -> bool:
        return os.path.exists(self.path / _RUN)

    @property
    def is_of_run(self) -> bool:
        """Whether `orch run` wrote it, alone or as an entry of a suite."""
        return os.path.exists(self.request) or self._is_within(_REQUEST)

    @property
    def is_in_search(self) -> bool:
        """Whether it is the folder of `orch tune`, or of one of its trials."""
        return os.path.exists(self.path / _TUNE) or self._is_within(_TUNE)

    def _is_within(self, document: str) -> bool:
        """Whether this folder, or one above it, is a suite's and has this document."""
        real = self.path.resolve()
        suites = [folder for folder in (real, *real.parents) if os.path.exists(folder / _SUITE)]
        return any(os.path.exists(suite / document) for suite in suites)

    @property
    def accepted_at(self) -> float | None:
        """When the user accepted this run as a baseline, in Unix time."""
        path = self.path / _ACCEPTED
        return read_document(path, AcceptedBaseline, "Remove it.").time if path.exists() else None

    @property
    def has_results(self) -> bool:
        found = self.runs() if (self.path / _SUITE).exists() else [self]
        return any(any(f.path.glob(name)) for f in found for name in (_POINTS, _EVAL))

    @property
    def has_failed(self) -> bool:
        """Whether a point is invalid, or the accuracy gate was not passed."""
        is_invalid = any(point.verdict == "invalid" for point in self.read_points())
        return is_invalid or bool((accuracy := self.read_accuracy()) and not accuracy.passed)

    def read_suite(self) -> SuiteRecord | None:
        path = self.path / _SUITE
        return read_document(path, SuiteRecord, "Remove it.") if path.exists() else None

    def read_tuning(self) -> TuneRecord | None:
        path = self.path / _TUNE
        return read_document(path, TuneRecord, "Name a new folder.") if path.exists() else None

    def read_run(self) -> RunRecord:
        if not self.has_run:
            remedy = "Name the folder that `orch sweep` or `orch run` printed."
            raise InputError.of("not-a-run", f"{self.path} has no {_RUN}", remedy)
        run = read_document(self.path / _RUN, RunRecord, "Name another run.")
        return replace(run, plan=run.plan and upgrade_plan(run.plan))

    def read_node_facts(self) -> NodeFacts:
        """Return what is recorded of the hardware that the run's servers were compiled for."""
        plan = self.read_run().plan
        try:
            # BaseLoader ignores tags, so the file's secrets need not be in the environment.
            keys = yaml.load(self.cluster.read_bytes(), yaml.BaseLoader)
            hardware = {key: keys[key] for key in ("gpu_arch", "rdma_devices") if key in keys}
            cluster = Cluster.model_validate(hardware)
        except (OSError, TypeError, ValueError, yaml.YAMLError):  # The user may have edited it.
            cluster = Cluster()
        return facts_of_launch(plan, cluster) if plan else NO_FACTS

    def read_points(self) -> list[Point]:
        remedy = "Remove it, and measure that point again with --resume."
        points = [read_document(path, Point, remedy) for path in self.path.glob(_POINTS)]
        return sorted(points, key=lambda point: point.slot)

    def read_accuracy(self) -> Accuracy | None:
        path = self.path / _EVAL
        return read_document(path, Accuracy, "Remove it.") if path.exists() else None

    # ---- Writing

    def write_suite(self, record: SuiteRecord) -> None:
        write_file(self.path / _SUITE, encode_document(record))

    def write_tuning(self, record: TuneRecord) -> None:
        write_file(self.path / _TUNE, encode_document(record))

    @property
    def best(self) -> Path:
        """Where a search has its winner. One that the user has edited is left alone."""
        names = (path.with_suffix(".yaml") for path in _numbered(self.path, "best"))
        return next(filter(is_replaceable, names))

    def write_best(self, topology: str | None) -> None:
        """None removes an earlier one, which a stricter SLO has ruled out."""
        if topology:
            write_file(self.best, add_checksum(topology.encode()))
        else:
            self.best.unlink(missing_ok=True)

    def write_run(self, record: RunRecord) -> None:
        write_file(self.path / _RUN, encode_document(record))

    def write_accuracy(self, accuracy: Accuracy) -> None:
        write_file(self.path / _EVAL, encode_document(accuracy))

    def accept(self) -> None:
        write_file(self.path / _ACCEPTED, encode_document(AcceptedBaseline(time.time())))

    def set_accuracy_aside(self) -> None:
        with translate_write_errors(kept := self.unused_path("eval-failed") / _EVAL):
            kept.parent.mkdir()
            (self.path / _EVAL).rename(kept)

    def write_inputs(self, topology: str, cluster: str) -> None:
        for path, text in ((self.topology, topology), (self.cluster, cluster)):
            if is_replaceable(path):
                write_file(path, add_checksum(text.encode()))

    def write_point(self, point: Point, documents: Mapping[str, Any]) -> None:
        """Each of the documents goes to the subfolder that is its key, under the point's name.

        The point goes last, so that one that exists is whole.
        """
        name = f"{point.name}.json"
        try:
            for subfolder, document in documents.items():
                write_file(self.path / subfolder / name, encode_document(document, indent=-1))
            write_file(self.path / "points" / name, encode_document(point.as_json()))
        except RunError as error:
            raise RunError(*error.diagnostics, self._rescue(point, name)) from None

    def _rescue(self, point: Point, name: str) -> Diagnostic:
        """The point may have taken an hour, so it goes wherever there is room."""
        data = encode_document(point.as_json(), indent=-1)
        try:
            write_file(path := Path(tempfile.mkdtemp(prefix="orch-"), name), data)
            where = f"the last point is safe in {path}"
        except (OSError, RunError):
            where = f"the last point, to be saved as {name}, is {data.decode().strip()}"
        remedy = f"Put it in {self.path / 'points'}, and go on with --resume --out {self.path}"
        return Diagnostic("note", "point-rescued", where, remedy)

    def unused_path(self, name: str) -> Path:
        """A path for logs that leaves those of an earlier launch alone."""
        return next(path for path in _numbered(self.path, name) if not os.path.exists(path))

    def begin_new_logs(self, name: str = "logs") -> None:
        self.logs = self.unused_path(name)


def _numbered(parent: Path, stem: str) -> Iterable[Path]:
    return (parent / (f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))


def _new_folder(stem: str) -> Path:
    for path in _numbered(RESULTS, stem):
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
