"""This module gives each of vLLM's KV connectors the ports and the settings that it needs."""

import itertools
from typing import Any

from orchestrator.adapters.engines.settings import as_map, json_flag
from orchestrator.adapters.wiring import PortBlock
from orchestrator.spec.plan import Group, Key, Process
from orchestrator.spec.schema.cluster import Ports

KV_TRANSFER_CONFIG = Key("flag", "kv-transfer-config")

EXTRA_CONFIG = "kv_connector_extra_config"

KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def rendered_transfer(rank: Process) -> dict[str, Any]:
    """Returns the transfer config on the rank's command line, with what orch has added."""
    words = itertools.pairwise(rank.argv)
    return as_map(
        next(((value,) for flag, value in words if flag == str(KV_TRANSFER_CONFIG)), None)
    )


NIXL, MORIIO, MULTI = "NixlConnector", "MoRIIOConnector", "MultiConnector"
MOONCAKE = "MooncakeConnector"
ROUTER_NAMES = {NIXL: "nixl", MORIIO: "moriio"}

MORIIO_OPTIONS = ("read_mode", "qp_per_transfer", "post_batch_size", "num_workers")


def connector_of(group: Group) -> str | None:
    """Returns the connector between prefill and decode, which may be inside a MultiConnector."""
    if group.role == "server":
        return None
    name = str(json_flag(group, KV_TRANSFER_CONFIG).get("kv_connector", NIXL))
    members = extras_of(group).get("connectors") if name == MULTI else None
    names = [as_map(m).get("kv_connector") for m in members] if isinstance(members, list) else []
    return NIXL if NIXL in names else name


def extras_of(group: Group) -> dict[str, Any]:
    return as_map(json_flag(group, KV_TRANSFER_CONFIG).get(EXTRA_CONFIG))


def transfer_ports(group: Group, first: Ports, otherwise: str | None = None) -> list[PortBlock]:
    """NIXL adds the DP rank to its port, and MoRI-IO adds the GPU's number to its two ports."""
    counts: dict[str | None, dict[str, int]] = {
        NIXL: {"side_channel": group.shape.dp},
        MORIIO: dict.fromkeys(("handshake", "notify"), group.gpus // group.nodes),
    }
    # Any connector of an aggregated server may use NIXL, whose default port is the same for all.
    connector = connector_of(group) or (NIXL if KV_TRANSFER_CONFIG in group.active else otherwise)
    return [
        PortBlock(first.bootstrap, {f"{name}{n or ''}": n for n in range(count)})
        for name, count in counts.get(connector, {}).items()
    ]


def transfer_env(rank: Process) -> dict[str, str]:
    if "side_channel" not in rank.ports:
        return {}
    # NIXL's default host is localhost, which no other node can use.
    port = str(rank.ports["side_channel"])
    return {"VLLM_NIXL_SIDE_CHANNEL_HOST": rank.address, "VLLM_NIXL_SIDE_CHANNEL_PORT": port}


def transfer_config(group: Group) -> dict[str, Any]:
    given = json_flag(group, KV_TRANSFER_CONFIG)
    # NIXL learns its part from each request, so recipes give both roles the same kv_both.
    takes_both = given.get("kv_role") == "kv_both" and connector_of(group) != MORIIO
    role = "kv_both" if takes_both else KV_ROLES[group.role]
    return given | {"kv_connector": given.get("kv_connector", NIXL), "kv_role": role}
