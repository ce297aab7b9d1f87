"""A run's folder: what was measured, and one file for each point."""

import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orchestrator.diagnostics import InputError, Origin
from orchestrator.plan import Plan
from orchestrator.store.files import file_name, read_document, write_document


@dataclass(frozen=True)
class _Run:
    plan: Plan | None


class RunFolder:
    """Owns every file name in the folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / "logs"

    @classmethod
    def create(cls, out: Path | None, name: str) -> Self:
        """`out`, or a new folder under ./results. Earlier results are never overwritten."""
        try:
            if out is None:
                return cls(_new_folder(Path("results"), name))
            out.mkdir(parents=True, exist_ok=True)
            if any(out.glob("points/*.json")):
                message, remedy = f"{out} already holds results", "Name a new folder."
                raise InputError.of("bad-out", message, remedy, Origin("--out"))
            return cls(out)
        except OSError as error:
            message = f"cannot create {error.filename}: {error.strerror}"
            raise InputError.of("bad-out", message, "Name another folder with --out.") from None

    def write_run(self, description: Mapping[str, Any]) -> None:
        write_document(self.path / "run.json", description)

    def read_plan(self) -> Plan:
        path = self.path / "run.json"
        plan = path.exists() and read_document(path, _Run, "Name another run.").plan
        if not plan:
            message = f"{self.path} is not a run of one of orch's own deployments"
            raise InputError.of("not-a-run", message, "Name a folder that has a plan in run.json.")
        return plan

    def write_point(self, point: Mapping[str, Any]) -> None:
        name = "isl{isl}-osl{osl}-conc{max_concurrency}-r{repeat}.json".format_map(point)
        write_document(self.path / "points" / name, point)

    def discard_if_empty(self) -> None:
        if not any(self.path.iterdir()):
            self.path.rmdir()


def _new_folder(parent: Path, name: str) -> Path:
    stem = f"{file_name(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    parent.mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir()
            break
        except FileExistsError:
            continue
    return path
