"""The trials of a search, as its folder holds them. Lanes add to it side by side."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from orchestrator.campaign.tuning.choice import Proposal
from orchestrator.campaign.tuning.climb import Climb
from orchestrator.campaign.tuning.space import Candidate, Space, Trial, best_throughput
from orchestrator.results import Point, SuiteRecord
from orchestrator.results.schema.point import Slot
from orchestrator.results.schema.records import Setback, TrialRecord, TuneRecord
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError


class History:
    """The folder is also a suite's, with an entry for each trial."""

    def __init__(self, name: str, space: Space, asked: Space, folder: RunFolder) -> None:
        """`asked` is the space with every host, since an earlier trial may have had more free."""
        self.space, self._name, self._folder = space, name, folder
        self._changing = threading.RLock()
        stored = (folder.read_tuning() or TuneRecord()).trials
        allowed = {x.name: x for family in asked.families for x in asked.candidates(family)}
        if strange := [record.name for record in stored if record.name not in allowed]:
            message = f"{folder.path} holds another search, which tried {strange[0]}"
            raise InputError.of("other-run", message, "Repeat its options, or name a new folder.")
        self._records = {allowed[record.name]: record for record in stored}
        self._points = {each: self.folder_of(each).read_points() for each in self._records}
        for trial in self.trials:
            if trial.has_failed:  # Whoever resumes may have mended the cause.
                self._records[trial.candidate].setbacks.clear()

    def adopt_slo(self) -> None:
        """A search may be resumed under another SLO, by which all its trials are then ranked."""
        for folder in filter(attrgetter("has_run"), map(self.folder_of, self._records)):
            run = folder.read_run()
            folder.write_run(
                replace(run, sweep=run.sweep.model_copy(update={"slo": self.space.slo}))
            )

    @property
    def trials(self) -> list[Trial]:
        with self._changing:
            return [Trial(x, self._points[x], [*r.setbacks]) for x, r in self._records.items()]

    def folder_of(self, candidate: Candidate) -> RunFolder:
        return self._folder.entry(candidate.path)

    def begin(self, proposal: Proposal) -> int:
        """Gives the trial's number."""
        candidate = proposal.candidate
        with self._changing:
            record = TrialRecord(candidate.name, proposal.predicted)
            self._records.setdefault(candidate, record)
            self._points.setdefault(candidate, [])
            self.save()
            return list(self._records).index(candidate) + 1

    def add(self, candidate: Candidate, *setbacks: Setback, loads: int = 0) -> None:
        """Takes in what its folder has gained."""
        with self._changing:
            self._points[candidate] = self.folder_of(candidate).read_points()
            self._records[candidate].setbacks += setbacks
            self._records[candidate].loads += loads
            self.save()

    def save(self, account: Sequence[str] = (), missing: dict[str, str] | None = None) -> None:
        failures = {x.candidate.name: x.setbacks[-1].why for x in self.trials if x.has_failed}
        entries = [list(candidate.path) for candidate in self._records]
        record = TuneRecord(list(self._records.values()), list(account), missing or {})
        self._folder.write_tuning(record)
        self._folder.write_suite(SuiteRecord(self._name, entries, failures))


@dataclass(frozen=True)
class TrialGuide:
    history: History
    proposal: Proposal

    def next_slot(self) -> Slot | None:
        trials, space = {x.candidate: x for x in self.history.trials}, self.history.space
        own = trials.pop(self.proposal.candidate)
        rival = best_throughput(list(trials.values()), space.slo)
        return Climb(space, own).next_slot(self.proposal.start, rival)

    def measured(self, point: Point) -> None:
        setback = Setback(point.max_concurrency, "; ".join(point.reasons))
        self.history.add(self.proposal.candidate, *[setback] * (point.verdict == "invalid"))
