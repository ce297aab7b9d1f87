"""etcd, in which Dynamo's workers register, and NATS, which may carry its requests and events."""

import json

from orchestrator.adapters.services.base import ClientSettings, Config, Service
from orchestrator.adapters.wiring import Flags, Wiring
from orchestrator.spec.plan import Probe, Process
from orchestrator.spec.schema.cluster import Cluster

_HOW_TO_GET = (
    "Install it on the node (Debian: {package}), give its path under programs in the cluster file, "
    "or give services.{name}.image."
)


class Etcd(Service):
    program = "etcd"
    is_infrastructure = True
    managed_flags = ("listen-client-urls", "advertise-client-urls", "listen-peer-urls")
    how_to_get = _HOW_TO_GET.format(package="etcd-server", name="etcd")

    @property
    def port_offsets(self) -> dict[str, int]:
        return {"client": 0, "peer": 1}

    def wire(self, service: Process, config: Config, cluster: Cluster) -> Wiring:
        folder = service.folder_in(cluster.work_dir)
        peer_url = f"http://{service.address}:{service.ports['peer']}"
        flags: Flags = {
            "data-dir": f"{folder}/data",
            "listen-client-urls": service.url,
            "advertise-client-urls": service.url,
            "listen-peer-urls": peer_url,
            "initial-advertise-peer-urls": peer_url,
            "initial-cluster": f"default={peer_url}",
            # The data ends with the deployment, and a slow disk would let the leases run out.
            "unsafe-no-fsync": True,
        }
        return Wiring(self.program_on(cluster), flags, folders=(folder,), joins_values=True)

    def probe(self, service: Process) -> Probe:
        return Probe("health", service.name, "/health")

    def client_settings(
        self, service: Process, config: Config, client: Process, folder: str
    ) -> ClientSettings:
        return ClientSettings({"ETCD_ENDPOINTS": service.url}, files={})


class Nats(Service):
    program = "nats-server"
    is_infrastructure = True
    has_config_file = True
    managed_flags = ("addr", "port", "config")
    how_to_get = _HOW_TO_GET.format(package="nats-server", name="nats")

    def wire(self, service: Process, config: Config, cluster: Cluster) -> Wiring:
        folder = service.folder_in(cluster.work_dir)
        config_path = f"{folder}/nats.conf"
        flags: Flags = {
            "addr": service.address,
            "port": service.port,
            "config": config_path if config else None,
            "jetstream": True,
            "store_dir": f"{folder}/data",
        }
        files = {config_path: json.dumps(dict(config), indent=1) + "\n"} if config else {}
        program = self.program_on(cluster)
        return Wiring(program, flags, files=files, folders=(folder,), joins_values=True)

    def client_settings(
        self, service: Process, config: Config, client: Process, folder: str
    ) -> ClientSettings:
        return ClientSettings({"NATS_SERVER": f"nats://{service.address}:{service.port}"}, files={})
