"""The deployments of one command, which run side by side on hosts of their own."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from orchestrator.campaign.lane import LaneRunner
from orchestrator.campaign.request import RunRequest
from orchestrator.deploy.live import Controller
from orchestrator.deploy.records import key_of, lane_name
from orchestrator.deploy.selection import readable_footprints
from orchestrator.progress.tasks import CancelToken, TaskGroup
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.schema.cluster import Cluster

UNWIND_SECONDS = 30


class Lanes:
    """It has a runner for each of `count` lanes, and for any other that a killed run has left."""

    def __init__(
        self,
        controller: Controller,
        name: str,
        count: int,
        site: Cluster,
        request: RunRequest,
        *,
        is_of_a_suite: bool,
    ) -> None:
        self._reporter = controller.reporter
        self._cancel = CancelToken(controller.reporter.cancel)
        stored = readable_footprints(controller)[0]
        left = [found.name for found in stored if found.family == key_of(name, site)]
        names = dict.fromkeys([*(lane_name(name, lane + 1) for lane in range(count)), *left])

        def own(lane: int) -> Controller:
            reporter = replace(
                self._reporter, cancel=self._cancel, lane=lane if count > 1 else None
            )
            return replace(controller, reporter=reporter)

        self.runners = [
            LaneRunner(own(n), x, site, request, is_of_a_suite=is_of_a_suite)
            for n, x in enumerate(names, 1)
        ]

    @contextmanager
    def owning(self, run_folder: RunFolder) -> Iterator[None]:
        with ExitStack() as owned:
            for runner in self.runners:
                owned.enter_context(runner.owning(run_folder))
            yield

    def make_room(self, needs: Mapping[LaneRunner, Collection[str]]) -> None:
        """Takes down each lane that is on hosts which another needs."""
        for runner in self.runners:
            if runner.is_on([h for other, own in needs.items() if other != runner for h in own]):
                runner.finish()

    def side_by_side(self, jobs: Sequence[Callable[[], None]]) -> None:
        if len(jobs) == 1:
            return jobs[0]()
        with TaskGroup() as tasks:
            running = list(map(tasks.start, jobs))
            try:
                wait(running, return_when=FIRST_EXCEPTION)
                tasks.check()
            except BaseException:
                self._cancel.cancel()
                with self._reporter.uninterrupted():
                    wait(running, UNWIND_SECONDS)
                raise
