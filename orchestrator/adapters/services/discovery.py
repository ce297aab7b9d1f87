"""etcd, in which Dynamo's workers register, and NATS, which may carry its requests and events."""

import json

from orchestrator.adapters.services.base import Access, Config, Service
from orchestrator.adapters.wiring import Flags, Wiring
from orchestrator.spec.plan import Probe, Process
from orchestrator.spec.schema.cluster import Cluster

_HOW_TO_GET = (
    "Install it on the node (Debian: {0}), give its path under programs in the cluster file, "
    "or give services.{1}.image."
)


class Etcd(Service):
    program, is_infrastructure = "etcd", True
    managed_flags = ("listen-client-urls", "advertise-client-urls", "listen-peer-urls")
    how_to_get = _HOW_TO_GET.format("etcd-server", "etcd")

    @property
    def port_offsets(self) -> dict[str, int]:
        return {"client": 0, "peer": 1}

    def wire(self, own: Process, config: Config, cluster: Cluster) -> Wiring:
        folder, peer = own.folder_in(cluster.work_dir), f"http://{own.address}:{own.ports['peer']}"
        flags: Flags = {
            "data-dir": f"{folder}/data",
            "listen-client-urls": own.url,
            "advertise-client-urls": own.url,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            # Its data ends with the deployment, and a slow disk would let the leases run out.
            "unsafe-no-fsync": True,
        }
        return Wiring(self.program_on(cluster), flags, folders=(folder,), joins_values=True)

    def probe(self, own: Process) -> Probe:
        return Probe("health", own.name, "/health")

    def client_settings(self, own: Process, config: Config, client: Process, folder: str) -> Access:
        return Access({"ETCD_ENDPOINTS": own.url}, {})


class Nats(Service):
    program, is_infrastructure, has_config_file = "nats-server", True, True
    managed_flags = ("addr", "port", "config")
    how_to_get = _HOW_TO_GET.format("nats-server", "nats")

    def wire(self, own: Process, config: Config, cluster: Cluster) -> Wiring:
        folder = own.folder_in(cluster.work_dir)
        files = {f"{folder}/nats.conf": json.dumps(dict(config), indent=1) + "\n"} if config else {}
        flags: Flags = {"addr": own.address, "port": own.port, "config": next(iter(files), None)}
        flags |= {"jetstream": True, "store_dir": f"{folder}/data"}
        return Wiring(
            self.program_on(cluster), flags, files=files, folders=(folder,), joins_values=True
        )

    def client_settings(self, own: Process, config: Config, client: Process, folder: str) -> Access:
        return Access({"NATS_SERVER": f"nats://{own.address}:{own.port}"}, {})
