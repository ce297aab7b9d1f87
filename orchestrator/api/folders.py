"""The folder that an operation writes its results into."""

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.api.arguments import AnyPath, as_path
from orchestrator.diagnostics import Diagnostic, RunError
from orchestrator.events.reporter import Reporter
from orchestrator.store.deployments import default_home
from orchestrator.store.history import remember
from orchestrator.store.runs import RunFolder


@contextmanager
def results_folder(
    out: AnyPath | None, name: str, purpose: str, reporter: Reporter, *, resume: bool
) -> Iterator[RunFolder]:
    """Claims a results folder. After an interrupt or a failure, it says how to resume."""
    with RunFolder.chosen(as_path(out), name, resume=resume).claimed(
        purpose, resume=resume
    ) as folder:
        remember(default_home(), folder.path, name, purpose)
        if resume and not out:
            nothing = "There is no run to resume in ./results."
            reporter.say(f"Resuming {folder.path}" if folder.runs() else nothing)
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
