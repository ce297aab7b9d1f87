"""Mooncake's master, through which workers share a store of KV caches."""

import json

from orchestrator.adapters.services.base import Access, Config, Service
from orchestrator.adapters.wiring import Flags, Wiring
from orchestrator.spec.plan import Process
from orchestrator.spec.schema.cluster import Cluster


class Mooncake(Service):
    program, has_config_file = "mooncake_master", True
    managed_flags = ("port", "http_metadata_server_port", "metrics_port")
    how_to_get = (
        "It comes with mooncake-transfer-engine. Give services.mooncake an image that has it."
    )

    @property
    def port_offsets(self) -> dict[str, int]:
        return {"client": 0, "metadata": 1, "metrics": 2}

    def wire(self, own: Process, config: Config, cluster: Cluster) -> Wiring:
        flags: Flags = {
            "port": own.port,
            "enable_http_metadata_server": True,
            "http_metadata_server_port": own.ports["metadata"],
            "metrics_port": own.ports["metrics"],
            "rpc_address": own.address,
            "http_metadata_server_host": own.address,  # Up to 0.3.13 at least, it ignores this.
            "metrics_host": own.address,
            "undefok": "metrics_host",  # An older master has no such flag, and must still start.
        }
        return Wiring(self.program_on(cluster), flags, joins_values=True)

    def client_settings(self, own: Process, config: Config, client: Process, folder: str) -> Access:
        """SGLang reads the variables, and vLLM reads the file, which holds the service's config."""
        master, path = f"{own.address}:{own.port}", f"{folder}/mooncake.json"
        metadata = f"http://{own.address}:{own.ports['metadata']}/metadata"
        env = {
            "MOONCAKE_MASTER": master,
            "MOONCAKE_TE_META_DATA_SERVER": metadata,
            "MOONCAKE_LOCAL_HOSTNAME": client.address,
            "MOONCAKE_CONFIG_PATH": path,
        }
        store = {"metadata_server": metadata, **config, "master_server_address": master}
        return Access(env, {path: json.dumps(store, indent=1) + "\n"})
