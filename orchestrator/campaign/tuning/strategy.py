"""The strategy of `orch tune`. Each trial measures one layout, at concurrencies that it chooses."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from orchestrator.campaign.strategy import Outcome, Strategy, Trial
from orchestrator.campaign.tuning.choice import LayoutChooser, Proposal
from orchestrator.campaign.tuning.concurrency import ConcurrencySearch
from orchestrator.campaign.tuning.space import (
    ATTEMPTS,
    Layout,
    LayoutResult,
    SearchSpace,
    best_throughput,
)
from orchestrator.results import Point
from orchestrator.results.schema.point import Slot
from orchestrator.results.schema.records import Setback, TrialRecord
from orchestrator.spec.loading.topology import LayeredTopology


class TuneStrategy(Strategy):
    """Searches for the layout with the most throughput per GPU within the SLO."""

    def __init__(
        self,
        space: SearchSpace,
        topology_of: Callable[[Layout, int], LayeredTopology],
        earlier: Iterable[tuple[Layout, TrialRecord, Sequence[Point]]] = (),
    ) -> None:
        """Begin a search, or resume one from the `earlier` trials that its folder holds.

        `topology_of` builds the topology that runs a layout at a concurrency.
        """
        self._space = space
        self._topology_of = topology_of
        self._records: dict[Layout, TrialRecord] = {}
        self._points: dict[Layout, Sequence[Point]] = {}
        self._proposals: dict[tuple[str, ...], Proposal] = {}  # this round's, by the trial's path
        self.failed_by_cluster: set[Layout] = set()  # layouts that might have worked on other hosts
        for layout, record, points in earlier:
            # A failed layout gets another chance, since the user may have fixed the cause.
            has_failed = LayoutResult(layout, points, record.setbacks).has_failed
            self._records[layout] = replace(record, setbacks=[]) if has_failed else record
            self._points[layout] = points

    @property
    def results(self) -> list[LayoutResult]:
        """The results of every layout that has been begun, in the order of their first launches."""
        return [self._result_of(layout) for layout in self._records]

    @property
    def trial_records(self) -> list[TrialRecord]:
        """What a resumed search needs of each trial, apart from its points."""
        return list(self._records.values())

    def next_round(self) -> list[Trial]:
        """Return a trial for each layout that is worth measuring, most useful first."""
        proposals = LayoutChooser(self._space, self.results).proposals()
        self._proposals = {proposal.layout.path: proposal for proposal in proposals}
        trials = []
        for proposal in proposals:
            layout = proposal.layout
            concurrency = min(proposal.start_concurrency, layout.shape.max_concurrency)
            trials.append(
                Trial(layout.path, self._topology_of(layout, concurrency), is_guided=True)
            )
        return trials

    def begin(self, trial: Trial) -> str:
        proposal = self._proposals[trial.path]
        layout = proposal.layout
        self._records.setdefault(layout, TrialRecord(layout.name, proposal.predicted))
        self._points.setdefault(layout, [])
        number = list(self._records).index(layout) + 1
        return f"Trial {number}: {layout.name} on {layout.gpus} GPUs, because {proposal.why}"

    def next_slot(self, trial: Trial) -> Slot | None:
        proposal = self._proposals[trial.path]
        others = [result for result in self.results if result.layout != proposal.layout]
        search = ConcurrencySearch(self._space, self._result_of(proposal.layout))
        return search.next_slot(
            proposal.start_concurrency, best_throughput(others, self._space.slo)
        )

    def record_point(self, trial: Trial, point: Point) -> None:
        layout = self._proposals[trial.path].layout
        # A point that is measured again replaces the earlier one, as it does in the folder.
        by_slot = {earlier.slot: earlier for earlier in self._points[layout]} | {point.slot: point}
        self._points[layout] = list(by_slot.values())
        if point.verdict == "invalid":
            setback = Setback(point.max_concurrency, "; ".join(point.reasons))
            self._records[layout].setbacks.append(setback)

    def record_outcome(self, trial: Trial, outcome: Outcome) -> None:
        layout = self._proposals[trial.path].layout
        self._points[layout] = outcome.points
        record = self._records[layout]
        record.loads += outcome.model_loads
        if failure := outcome.failure:
            attempts_used = ATTEMPTS if failure.is_permanent else 1
            record.setbacks += [Setback(None, failure.why)] * attempts_used
            if failure.may_be_the_cluster:
                self.failed_by_cluster.add(layout)

    def _result_of(self, layout: Layout) -> LayoutResult:
        return LayoutResult(layout, self._points[layout], list(self._records[layout].setbacks))
