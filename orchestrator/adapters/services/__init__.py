"""What runs beside the workers and takes no requests, such as etcd or a KV store.

To add a kind that a topology can ask for by name, extend `Service` and list it here.
"""

from orchestrator.adapters.services.base import Service
from orchestrator.adapters.services.discovery import Etcd, Nats
from orchestrator.adapters.services.mooncake import Mooncake

__all__ = ["SERVICES", "Service", "service_kind"]

SERVICES: dict[str, type[Service]] = {"etcd": Etcd, "nats": Nats, "mooncake": Mooncake}


def service_kind(name: str) -> type[Service]:
    """A name that orch does not know stands for the user's own command."""
    return SERVICES.get(name, Service)
