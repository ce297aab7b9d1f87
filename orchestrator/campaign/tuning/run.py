"""Runs a search in rounds. Each has the most useful trials that the hosts can hold at once."""

import functools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.bench.record import require_same_sweep, require_same_topology
from orchestrator.campaign.lane import LaneRunner
from orchestrator.campaign.lanes import Lanes
from orchestrator.campaign.request import RunRequest
from orchestrator.campaign.tuning.choice import Chooser, Proposal
from orchestrator.campaign.tuning.history import History, TrialGuide
from orchestrator.campaign.tuning.holes import missing_trials
from orchestrator.campaign.tuning.layouts import Layouts, changed
from orchestrator.campaign.tuning.space import ATTEMPTS, Candidate, Space
from orchestrator.campaign.tuning.wording import account_of
from orchestrator.compiler import compile_plan, draft_plan
from orchestrator.compiler.flatten import flatten
from orchestrator.deploy.live import Controller
from orchestrator.progress.tasks import Cancelled, CancelToken
from orchestrator.results.load_level import LoadLevel
from orchestrator.results.schema.records import Setback
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError, OrchError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.suite import Suite
from orchestrator.spec.plan import Group, Plan

_INTERRUPTED = "The search was interrupted."
# After these errors a trial's own workers are at fault. After any other it may be the cluster.
_WORKER_FAULTS = ("process-exited", "startup-timeout", "differs-from-plan")


class _Placed(NamedTuple):
    proposal: Proposal
    runner: LaneRunner
    hosts: list[str]


class TuneRun:
    def __init__(
        self,
        controller: Controller,
        suite: Suite,
        layouts: Layouts,
        asked: Space,
        request: RunRequest,
        folder: RunFolder,
    ) -> None:
        """`layouts` are for the hosts that are free, and `asked` is the space with every host."""
        self._controller, self._reporter = controller, controller.reporter
        self._name, self._layouts, self._space = suite.name, layouts, layouts.space
        self._request, self._folder = request, folder
        self._history = History(suite.name, layouts.space, asked, folder)
        # Without --gpus, the user has asked only for the best on whatever hosts are free.
        self._asked = asked if request.gpus else layouts.space
        self._hindered: set[Candidate] = set()  # the trials that met a fault of the cluster
        self._quickest: float = 0  # of the rounds that have measured something, in seconds
        self._refuse_other_trials()

    def run(self, cluster: ClusterFile, budget: float | None) -> None:
        """However it ends, the folder says what is best so far."""
        deadline = time.monotonic() + budget if budget else None
        cancel = CancelToken(self._reporter.cancel, deadline)
        timed = replace(self._controller, reporter=replace(self._reporter, cancel=cancel))
        lanes = Lanes(
            timed,
            self._name,
            self._lanes_on(cluster),
            cluster.spec,
            self._request,
            is_of_a_suite=False,
        )
        with lanes.owning(self._folder):
            self._history.save()
            self._history.adopt_slo()
            self._request.save(self._folder)
            ending = _INTERRUPTED
            try:
                ending = self._search(lanes, cluster, deadline)
            except Cancelled:
                self._reporter.cancel.raise_if_cancelled()
                ending = "The budget of time ran out."
            finally:
                self._conclude(ending, cluster)

    def _search(self, lanes: Lanes, cluster: ClusterFile, deadline: float | None) -> str:
        while proposals := Chooser(self._space, self._history.trials).proposals():
            began, points = time.monotonic(), self._points()
            if deadline and began + self._quickest > deadline:
                return "The budget of time has no room for another trial."
            placed = list(self._placed(proposals, lanes.runners, cluster))
            lanes.make_room({each.runner: each.hosts for each in placed})
            jobs = [functools.partial(self._try, each, cluster.on(each.hosts)) for each in placed]
            lanes.side_by_side(jobs)
            if self._points() > points:
                self._quickest = min(filter(None, (self._quickest, time.monotonic() - began)))
        return ""

    def _points(self) -> int:
        return sum(len(trial.points) for trial in self._history.trials)

    def _lanes_on(self, cluster: ClusterFile) -> int:
        if any(topology.spec.pinned_hosts for topology in self._layouts.topologies.values()):
            return 1
        narrowest = min(len(plan.hosts) for plan in self._layouts.plans.values())
        return min(len(cluster.spec.hosts) // narrowest, len(self._space.families))

    def _placed(
        self, proposals: Sequence[Proposal], runners: Sequence[LaneRunner], cluster: ClusterFile
    ) -> Iterator[_Placed]:
        """The first always runs. If it is too large for the hosts, its launch says so."""
        loaded = {runner: runner.plan for runner in runners[: self._lanes_on(cluster)]}
        occupied = {host for plan in loaded.values() if plan for host in plan.hosts}
        free = sorted(cluster.spec.hosts, key=occupied.__contains__)
        for proposal in proposals:
            topology = self._layouts.topology_of(proposal.candidate, proposal.start)
            alone = None if topology.spec.pinned_hosts else draft_plan(topology, cluster.on([]))
            if alone and len(alone.hosts) <= len(free) and loaded:
                runner = max(loaded, key=lambda each: _shared_workers(alone, loaded[each]))
                used = draft_plan(topology, cluster.on(free), loaded=loaded.pop(runner)).hosts
                yield _Placed(proposal, runner, [host for host in free if host in used])
                free = [host for host in free if host not in used]
            elif proposal is proposals[0]:
                yield _Placed(proposal, runners[0], cluster.spec.hosts)
                return

    def _try(self, placed: _Placed, cluster: ClusterFile) -> None:
        (candidate, start, why, _), runner = placed.proposal, placed.runner
        number, guide = (
            self._history.begin(placed.proposal),
            TrialGuide(self._history, placed.proposal),
        )
        runner.reporter.say(f"Trial {number}: {candidate.name} on {candidate.gpus} GPUs, as {why}")
        topology = self._layouts.topology_of(candidate, min(start, candidate.family.ceiling))
        while guide.next_slot():
            setbacks, loads = list[Setback](), runner.loads
            try:
                with self._history.folder_of(candidate).claim("run", resume=True) as folder:
                    runner.explore(topology, cluster, folder, guide)
            except OrchError as error:
                runner.reporter.report(error.diagnostics)
                errors = (each for each in error.diagnostics if each.level == "error")
                cause, is_input = next(errors, error.diagnostics[0]), isinstance(error, InputError)
                if cause.code == "too-few-hosts" or not (is_input or cause.code in _WORKER_FAULTS):
                    self._hindered.add(candidate)
                tries = ATTEMPTS if is_input else 1  # Wrong input would only be wrong again.
                setbacks = [Setback(None, str(cause))] * tries
            finally:
                self._history.add(candidate, *setbacks, loads=runner.loads - loads)

    def _refuse_other_trials(self) -> None:
        cluster = self._request.inputs.load_cluster().on([])
        for trial in (trial for trial in self._history.trials if trial.points):
            family, folder = trial.candidate.family, self._history.folder_of(trial.candidate)
            require_same_sweep(folder, self._layouts.plans[family].sweep)
            earlier = folder.read_run().plan
            sized_for = earlier.sized_for if earlier else None
            topology = self._layouts.topology_of(trial.candidate, sized_for or family.start)
            require_same_topology(folder, topology, cluster)

    def _conclude(self, ending: str, cluster: ClusterFile) -> None:
        trials, slo = self._history.trials, self._space.slo
        account = account_of(self._space, trials, self._layouts.dropped, ending)
        within = [(best, trial.candidate) for trial in trials if (best := trial.best(slo))]
        if not within and self._folder.best.exists():
            account.append(f"{self._folder.best.name} was removed, as it misses this SLO.")
        missing = missing_trials(self._asked, self._space.room, trials, self._hindered)
        for name, why in missing.items():
            reason = why.partition("\n")[0].rstrip(".")
            account.append(f"{name} is missing, and could change the answer: {reason}.")
        self._history.save(account, missing)
        winner = max(within, key=lambda pair: pair[0].throughput, default=None)
        self._folder.write_best(winner and self._as_topology(*winner, cluster))
        if winner and ending == _INTERRUPTED:
            self._reporter.say(f"The best so far is in {self._folder.best}")

    def _as_topology(self, load: LoadLevel, candidate: Candidate, cluster: ClusterFile) -> str:
        """It works from any folder."""
        topology = self._layouts.topology_of(candidate, load.concurrency)
        label = " in a simulation" * load.repeats[0].simulated
        about = f"{candidate.name}, which had {load.throughput:,.0f} tokens/s a GPU{label}"
        own = {
            "name": self._name,
            "description": f"The best of a search: {about}.",
            "sweep.tags": [],  # Otherwise each later sweep would become the tag's baseline.
        }
        if dataset := topology.spec.sweep.dataset:
            own["sweep.dataset"] = os.path.abspath(os.path.expanduser(dataset))
        topology = changed(topology, own)
        return flatten(compile_plan(topology, cluster.on([])), topology, keep_secrets=False)


def _shared_workers(plan: Plan, loaded: Plan | None) -> int:
    def values(group: Group) -> object:
        return group.role, group.parallel, {key: each.value for key, each in group.active.items()}

    pairs = zip(plan.groups, loaded.groups if loaded else (), strict=False)
    return sum(min(a.workers, b.workers) for a, b in pairs if values(a) == values(b))
