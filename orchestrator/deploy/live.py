"""A deployment together with all that it takes to act on it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from orchestrator.deploy.doctor.survey import Survey
from orchestrator.deploy.fleet import Fleet, connect
from orchestrator.deploy.records import DeploymentRecord, DeploymentStore
from orchestrator.deploy.watching.probes import Probes
from orchestrator.progress.reporter import Reporter
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.plan import Plan
from orchestrator.spec.schema.cluster import Cluster


@dataclass(frozen=True)
class Controller:
    """What an operation reaches the world through: its records, its caller and the nodes."""

    store: DeploymentStore
    reporter: Reporter
    connect: Callable[[Cluster, Iterable[str]], Fleet] = connect

    @contextmanager
    def reach(self, record: DeploymentRecord) -> Iterator["LiveDeployment"]:
        with self.connect(record.cluster, record.plan.hosts) as fleet:
            yield LiveDeployment(self, record, fleet)


@dataclass
class LiveDeployment:
    """A deployment whose nodes can be asked. Its processes need not have started."""

    controller: Controller
    record: DeploymentRecord  # it is replaced as processes start and stop
    fleet: Fleet
    # What the nodes said of themselves, if they were asked in order to compile its plan.
    surveys: Mapping[str, Survey | RunError] = field(default_factory=dict)

    @property
    def plan(self) -> Plan:
        return self.record.plan

    @property
    def store(self) -> DeploymentStore:
        return self.controller.store

    @property
    def reporter(self) -> Reporter:
        return self.controller.reporter

    @property
    def probes(self) -> Probes:
        return Probes(self.plan, self.fleet)
