"""What `orch run` or `orch tune` was asked to do. It is kept in the run's folder, for --resume."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from orchestrator.deploy.changes.transition import LaunchOptions
from orchestrator.results.store.files import read_document, write_document
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.inputs import Inputs
from orchestrator.spec.loading.overrides import option_override
from orchestrator.spec.loading.suite import Entry, Suite

# How a request's topologies get their mode:
# - "as-written" leaves it to them, as `run` does.
# - "real-answers" is for `tune`. It takes throughput mode only from an option, never from a file.
# - "throughput-unless-stated" is what a request of an earlier release meant.
ModeRule = Literal["as-written", "real-answers", "throughput-unless-stated"]


@dataclass(frozen=True)
class _Stored:
    inputs: dict[str, Any]
    simulated: bool = False
    with_eval: bool = False
    gpus: int | None = None
    mode_rule: ModeRule = "throughput-unless-stated"


@dataclass(frozen=True)
class RunRequest:
    inputs: Inputs
    simulated: bool = False
    with_eval: bool = False
    gpus: int | None = None  # the most that a search may use
    strict: bool = False
    resume: bool = False
    launch: LaunchOptions = field(default_factory=LaunchOptions)
    mode_rule: ModeRule = "as-written"

    def load_suite(self) -> tuple[Suite, ClusterFile]:
        """Load the topologies, each in the mode in which this request runs it."""
        suite, cluster = self.inputs.load_suite()
        return replace(suite, entries=list(map(self._in_its_mode, suite.entries))), cluster

    def _in_its_mode(self, entry: Entry) -> Entry:
        topology, stated = entry.topology, entry.topology.spec.mode
        is_from_an_option = stated and topology.node.origin("mode").file.startswith("--")
        if self.mode_rule == "real-answers" and stated != "accuracy" and not is_from_an_option:
            change = option_override("orch tune", "mode", "serving")
        elif self.mode_rule == "throughput-unless-stated" and not stated:
            change = option_override("--resume", "mode", "throughput")
        else:
            return entry
        return replace(entry, topology=topology.with_override(change))

    def resuming(self, out: Path | None) -> Self:
        """Keep the mode rule of the request in `out`, for a run that names its topology again."""
        if not (self.resume and out and RunFolder(out).request.exists()):
            return self
        return replace(self, mode_rule=_read(RunFolder(out)).mode_rule)

    def save(self, folder: RunFolder) -> None:
        """A request for one entry never replaces that of the whole suite."""
        if self.inputs.entry and folder.request.exists() and not folder.read_tuning():
            return
        inputs = self.inputs.serialize()[0]
        stored = _Stored(inputs, self.simulated, self.with_eval, self.gpus, self.mode_rule)
        write_document(folder.request, stored)

    def continuing(self, out: Path | None, *, has_own_cluster: bool) -> Self:
        """Gives the request that is stored in `out`, with what this one changes."""
        earlier = self.load(out if self.resume else None)
        base = earlier.inputs.on_cluster(self.inputs.cluster) if has_own_cluster else earlier.inputs
        return replace(
            self,
            inputs=base.changed_by(self.inputs),
            simulated=self.simulated or earlier.simulated,
            with_eval=self.with_eval or earlier.with_eval,
            gpus=self.gpus or earlier.gpus,
            mode_rule=earlier.mode_rule,
        )

    @classmethod
    def load(cls, out: Path | None) -> Self:
        """Reads request.json, or else builds the request from topology.yaml and cluster.yaml."""
        folder = RunFolder(out or Path())
        if out and folder.request.exists():
            stored = _read(folder)
            return cls(
                Inputs.deserialize(stored.inputs),
                stored.simulated,
                stored.with_eval,
                stored.gpus,
                mode_rule=stored.mode_rule,
            )
        if not (out and folder.has_run and folder.topology.exists()):
            message = f"{out} does not say what to resume" if out else "no topology is given"
            remedy = "Name a topology, or give --resume with the --out of an earlier run."
            raise InputError.of(
                "no-such-topology", message, remedy, Origin("--out") if out else None
            )
        inputs = Inputs(str(folder.topology), cluster=folder.cluster)
        run = folder.read_run()
        was_rehearsal = run.simulated and not (run.plan and run.plan.is_mock)
        return cls(inputs, was_rehearsal, bool(folder.read_accuracy()))


def _read(folder: RunFolder) -> _Stored:
    return read_document(folder.request, _Stored, "Name a new folder.")
