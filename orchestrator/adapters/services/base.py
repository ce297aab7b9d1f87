"""A service that runs the user's own command, on which the known kinds build. It does no I/O."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from orchestrator.adapters.wiring import PortBlock, Wiring
from orchestrator.spec.plan import Probe, Process
from orchestrator.spec.schema.cluster import Cluster, Ports
from orchestrator.spec.schema.topology import ServiceSpec

Config = Mapping[str, Any]


class Access(NamedTuple):
    """What a process needs in order to use a service."""

    env: dict[str, str]
    files: dict[str, str]


class Service:
    program: ClassVar[str] = ""
    has_config_file: ClassVar[bool] = False
    # Such a service is one binary on the node, which front ends use too. A rehearsal runs it.
    is_infrastructure: ClassVar[bool] = False
    managed_flags: ClassVar[tuple[str, ...]] = ()
    how_to_get: ClassVar[str] = "Check the service's command and image."

    def __init__(self, spec: ServiceSpec) -> None:
        self.spec = spec

    def ports(self, first: Ports) -> list[PortBlock]:
        """Its clients connect to the first one."""
        return [PortBlock(self.spec.port or first.service, self.port_offsets)]

    @property
    def port_offsets(self) -> dict[str, int]:
        return {"client": 0}

    def wire(self, own: Process, config: Config, cluster: Cluster) -> Wiring:
        """A `command` in the topology replaces the program that this gives."""
        return Wiring((), {})

    def probe(self, own: Process) -> Probe:
        return Probe("health" if self.spec.health else "tcp", own.name, self.spec.health or "")

    def client_settings(self, own: Process, config: Config, client: Process, folder: str) -> Access:
        """`folder` is where the client's files may go."""
        return Access({}, {})

    def program_on(self, cluster: Cluster) -> tuple[str]:
        """The cluster file's paths are those of the nodes, and not of an image."""
        is_on_node = self.is_infrastructure and not self.spec.image
        return (cluster.programs.get(self.program, self.program) if is_on_node else self.program,)
