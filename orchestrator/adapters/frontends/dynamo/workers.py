"""Dynamo's worker modules, such as `dynamo.vllm`, which run in place of the engines' own servers.

To put another engine behind Dynamo, subclass `DynamoWorker` and list it in `WORKERS`.
"""

from dataclasses import replace
from typing import ClassVar

from orchestrator.adapters.engines.settings import as_flag, json_flag
from orchestrator.adapters.engines.vllm.connectors import KV_TRANSFER_CONFIG, side_channel_ports
from orchestrator.adapters.engines.vllm.data_parallel import HYBRID_BALANCING, dp_ranks_per_node
from orchestrator.adapters.wiring import Flags, PortBlock, Wiring, consecutive_ports
from orchestrator.spec.plan import Group, Key, Model, Process
from orchestrator.spec.schema.cluster import Ports
from orchestrator.spec.schema.settings import WrittenValue

KV_EVENTS_CONFIG = Key("flag", "kv-events-config")


class DynamoWorker:
    """How an engine's launch changes when Dynamo's module, such as `dynamo.sglang`, runs it."""

    forwards_profiler_requests: ClassVar[bool] = False  # True if it passes on the whole request.
    # The first release of Dynamo in which such a worker can have several processes.
    multi_process_since: ClassVar[tuple[int, ...]] = ()

    def __init__(self, release: tuple[int, ...]) -> None:
        self.release = release

    def defaults(self, group: Group, model: Model) -> dict[Key, WrittenValue]:
        """Return the settings that Dynamo adds to the engine's defaults for a group."""
        return {}

    def ports(self, group: Group, first: Ports) -> list[PortBlock]:
        """Return the ports that one rank needs under Dynamo, beyond the engine's own."""
        if KV_EVENTS_CONFIG not in group.active or "endpoint" in json_flag(group, KV_EVENTS_CONFIG):
            return []
        return [_kv_events_ports(group, first)]

    def wire(self, wiring: Wiring, group: Group, rank: Process) -> Wiring:
        """Adapt the flags and variables of the engine's own server to Dynamo's worker module."""
        if "events" not in rank.ports or KV_EVENTS_CONFIG not in group.active:
            return wiring
        config = json_flag(group, KV_EVENTS_CONFIG)
        config["endpoint"] = f"tcp://*:{rank.ports['events']}"
        return replace(wiring, final=wiring.final | {KV_EVENTS_CONFIG.name: as_flag(config)})

    def _role_flags(self, role: str) -> Flags:
        if role == "server":
            return {}
        if self.release < (1,):
            return {f"is-{role}-worker": True}
        return {"disaggregation-mode": role}


class SglangWorker(DynamoWorker):
    forwards_profiler_requests = True


class MockerWorker(DynamoWorker):
    def wire(self, wiring: Wiring, group: Group, rank: Process) -> Wiring:
        # The mocker takes its request plane from the environment, as the front end does.
        return replace(wiring, flags=self._role_flags(group.role))


class VllmWorker(DynamoWorker):
    multi_process_since = (1, 0)

    def defaults(self, group: Group, model: Model) -> dict[Key, WrittenValue]:
        # Dynamo balances the traffic, so each node registers for its own DP ranks.
        return {HYBRID_BALANCING: True} if group.dp_attention and dp_ranks_per_node(group) else {}

    def ports(self, group: Group, first: Ports) -> list[PortBlock]:
        # Dynamo may turn on NIXL and, before 1.1, KV events even if no flag asks for them. Their
        # default ports are the same for every worker.
        blocks = []
        if group.role == "server" and KV_TRANSFER_CONFIG not in group.active:
            blocks.append(side_channel_ports(group, first))
        if self.release < (1, 1) and KV_EVENTS_CONFIG not in group.active:
            blocks.append(_kv_events_ports(group, first))
        return blocks + super().ports(group, first)

    def wire(self, wiring: Wiring, group: Group, rank: Process) -> Wiring:
        env = dict(wiring.env)
        if "events" in rank.ports and KV_EVENTS_CONFIG not in group.active:
            env["DYN_VLLM_KV_EVENT_PORT"] = str(rank.ports["events"])
        flags = {
            name: value for name, value in wiring.flags.items() if name not in ("host", "port")
        }
        flags |= self._role_flags(group.role)
        if self.release < (1,) and (group.role != "server" or KV_TRANSFER_CONFIG in group.active):
            flags["connector"] = "none"  # Dynamo's default would clash with the transfer config.
        # Unlike `vllm serve`, Dynamo takes the model as a flag.
        final = {name: value for name, value in wiring.final.items() if name != "model"}
        return super().wire(replace(wiring, flags=flags, env=env, final=final), group, rank)


class TrtllmWorker(DynamoWorker):
    def defaults(self, group: Group, model: Model) -> dict[Key, WrittenValue]:
        return {Key("flag", "served-model-name"): model.name}

    def wire(self, wiring: Wiring, group: Group, rank: Process) -> Wiring:
        (config_path,) = wiring.files
        flags: Flags = {
            "disaggregation-mode": None if group.role == "server" else group.role,
            "extra-engine-args": config_path,
            "request-plane": wiring.flags["request-plane"],
        }
        return replace(wiring, flags=flags, final={})


def _kv_events_ports(group: Group, first: Ports) -> PortBlock:
    """Return a port for each DP rank to publish KV events on. `first` has the preferred ports."""
    return consecutive_ports(first.bootstrap, "events", group.shape.dp)


WORKERS: dict[str, type[DynamoWorker]] = {
    "sglang": SglangWorker,
    "vllm": VllmWorker,
    "trtllm": TrtllmWorker,
    "mocker": MockerWorker,
}
