"""Mooncake's master, through which workers share a store of KV caches."""

import json

from orchestrator.adapters.services.base import ClientSettings, Config, Service
from orchestrator.adapters.wiring import Flags, Wiring
from orchestrator.spec.plan import Process
from orchestrator.spec.schema.cluster import Cluster


class Mooncake(Service):
    program = "mooncake_master"
    has_config_file = True
    managed_flags = ("port", "http_metadata_server_port", "metrics_port")
    how_to_get = (
        "mooncake_master comes with the package mooncake-transfer-engine. "
        "Set services.mooncake.image to an image that has it."
    )

    @property
    def port_offsets(self) -> dict[str, int]:
        return {"client": 0, "metadata": 1, "metrics": 2}

    def wire(self, service: Process, config: Config, cluster: Cluster) -> Wiring:
        flags: Flags = {
            "port": service.port,
            "enable_http_metadata_server": True,
            "http_metadata_server_port": service.ports["metadata"],
            "metrics_port": service.ports["metrics"],
            "rpc_address": service.address,
            "http_metadata_server_host": service.address,  # Up to 0.3.13 at least, this is ignored.
            "metrics_host": service.address,
            "undefok": "metrics_host",  # An older master has no such flag, and must still start.
        }
        return Wiring(self.program_on(cluster), flags, joins_values=True)

    def client_settings(
        self, service: Process, config: Config, client: Process, folder: str
    ) -> ClientSettings:
        # SGLang reads the variables, and vLLM reads the file, which holds the service's config.
        master = f"{service.address}:{service.port}"
        metadata_url = f"http://{service.address}:{service.ports['metadata']}/metadata"
        config_path = f"{folder}/mooncake.json"
        env = {
            "MOONCAKE_MASTER": master,
            "MOONCAKE_TE_META_DATA_SERVER": metadata_url,
            "MOONCAKE_LOCAL_HOSTNAME": client.address,
            "MOONCAKE_CONFIG_PATH": config_path,
        }
        store = {"metadata_server": metadata_url, **config, "master_server_address": master}
        return ClientSettings(env, {config_path: json.dumps(store, indent=1) + "\n"})
