"""The folder that an operation writes its results into."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.api.arguments import (
    AnyPath,
    OnEvent,
    as_path,
)
from orchestrator.deploy.live import Controller
from orchestrator.deploy.records import (
    DeploymentStore,
    default_home,
)
from orchestrator.progress.reporter import Reporter
from orchestrator.progress.tasks import CancelToken
from orchestrator.results.store.index import add_to_index
from orchestrator.results.store.run_folder import RESULTS, RunFolder
from orchestrator.spec.diagnostics import Diagnostic, RunError


@contextmanager
def results_folder(
    out: AnyPath | None, name: str, purpose: str, reporter: Reporter, *, resume: bool
) -> Iterator[RunFolder]:
    """Claims a results folder. After an interrupt or a failure, it says how to resume."""
    path = as_path(out)
    if resume and not out and purpose in ("run", "tune"):
        path = _folder_with_loaded_workers(name)
    with RunFolder.create(path, name, resume=resume).claim(purpose, resume=resume) as folder:
        add_to_index(default_home(), folder.path, name, purpose)
        if resume and not out:
            nothing = "There is no run to resume in ./results."
            reporter.say(f"Resuming {folder.path}" if path or folder.runs() else nothing)
        try:
            yield folder
        except KeyboardInterrupt:
            reporter.say(f"Interrupted. Finished points are kept: add --resume --out {folder.path}")
            raise
        except RunError as error:
            if not folder.has_results:
                raise
            remedy = "`orch report` shows them, and --resume measures the rest."
            kept = Diagnostic(
                "note", "points-kept", f"finished points are in {folder.path}", remedy
            )
            raise RunError(*error.diagnostics, kept) from None


def _folder_with_loaded_workers(name: str) -> Path | None:
    """Find the run in ./results that has left this deployment up. It may have no results yet."""
    job = os.environ.get("SLURM_JOB_ID")
    record = DeploymentStore(default_home()).get(f"{name}@{job}" if job else name)
    if not (record and record.starter and record.starter.run_folder):
        return None
    folder = Path(record.starter.run_folder)
    return RESULTS / folder.name if folder.parent == RESULTS.resolve() else None


def controller_for(on_event: OnEvent | None, cancel: CancelToken | None = None) -> Controller:
    return Controller(DeploymentStore(default_home()), Reporter(on_event, cancel or CancelToken()))
