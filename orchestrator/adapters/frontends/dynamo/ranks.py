"""Under Dynamo a rank runs Dynamo's module for its engine, in place of the engine's own server."""

from dataclasses import replace

from orchestrator.adapters.engines.settings import as_flag, json_flag
from orchestrator.adapters.engines.vllm.connectors import KV_TRANSFER_CONFIG, NIXL, transfer_ports
from orchestrator.adapters.engines.vllm.data_parallel import HYBRID_BALANCING, replicas_on_a_node
from orchestrator.adapters.wiring import Flags, PortBlock, Wiring
from orchestrator.spec.plan import Group, Key, Model, Process
from orchestrator.spec.schema.cluster import Ports
from orchestrator.spec.schema.settings import WrittenValue

KV_EVENTS = Key("flag", "kv-events-config")


class Ranks:
    """SGLang's ranks keep all their flags. The other engines change this."""

    def __init__(self, release: tuple[int, ...]) -> None:
        self.release = release

    def defaults(self, group: Group, model: Model) -> dict[Key, WrittenValue]:
        return {}

    def ports(self, group: Group, first: Ports) -> list[PortBlock]:
        """Each DP rank adds its number to the port on which it publishes its KV events."""
        if KV_EVENTS not in group.active or "endpoint" in json_flag(group, KV_EVENTS):
            return []
        return [_events_ports(group, first)]

    def wire(self, wiring: Wiring, group: Group, rank: Process) -> Wiring:
        if "events" not in rank.ports or KV_EVENTS not in group.active:
            return wiring
        events = json_flag(group, KV_EVENTS) | {"endpoint": f"tcp://*:{rank.ports['events']}"}
        return replace(wiring, final=wiring.final | {KV_EVENTS.name: as_flag(events)})

    def role_flags(self, role: str) -> Flags:
        if role == "server":
            return {}
        return (
            {"disaggregation-mode": role} if self.release >= (1,) else {f"is-{role}-worker": True}
        )


class MockerRanks(Ranks):
    def wire(self, wiring: Wiring, group: Group, rank: Process) -> Wiring:
        # It takes its request plane from the environment, as the front end does.
        return replace(wiring, flags=self.role_flags(group.role))


class VllmRanks(Ranks):
    def defaults(self, group: Group, model: Model) -> dict[Key, WrittenValue]:
        """Dynamo balances the load, so each node registers for its own DP ranks."""
        return {HYBRID_BALANCING: True} if group.dp_attention and replicas_on_a_node(group) else {}

    def ports(self, group: Group, first: Ports) -> list[PortBlock]:
        """Dynamo may give a worker NIXL unasked and, before 1.1, KV events. Each has one port."""
        is_unwired = group.role == "server" and KV_TRANSFER_CONFIG not in group.active
        channels = transfer_ports(group, first, NIXL) if is_unwired else []
        is_unasked = self.release < (1, 1) and KV_EVENTS not in group.active
        events = [_events_ports(group, first)] if is_unasked else super().ports(group, first)
        return [*channels, *events]

    def wire(self, wiring: Wiring, group: Group, rank: Process) -> Wiring:
        if "events" in rank.ports and KV_EVENTS not in group.active:
            port = {"DYN_VLLM_KV_EVENT_PORT": str(rank.ports["events"])}
            wiring = replace(wiring, env=wiring.env | port)
        flags = {k: v for k, v in wiring.flags.items() if k not in ("host", "port")}
        flags |= self.role_flags(group.role)
        if self.release < (1,) and (group.role != "server" or KV_TRANSFER_CONFIG in group.active):
            flags["connector"] = "none"  # Its default would clash with the transfer config.
        final = {name: value for name, value in wiring.final.items() if name != "model"}
        wiring = replace(wiring, flags=flags, final=final)
        return super().wire(wiring, group, rank)


class TrtllmRanks(Ranks):
    def defaults(self, group: Group, model: Model) -> dict[Key, WrittenValue]:
        return {Key("flag", "served-model-name"): model.name}

    def wire(self, wiring: Wiring, group: Group, rank: Process) -> Wiring:
        flags: Flags = {
            "disaggregation-mode": None if group.role == "server" else group.role,
            "extra-engine-args": next(iter(wiring.files)),
            "request-plane": wiring.flags["request-plane"],
        }
        return replace(wiring, flags=flags, final={})


def _events_ports(group: Group, first: Ports) -> PortBlock:
    return PortBlock(first.bootstrap, {f"events{n or ''}": n for n in range(group.shape.dp)})


RANKS: dict[str, type[Ranks]] = {
    "sglang": Ranks, "vllm": VllmRanks, "trtllm": TrtllmRanks, "mocker": MockerRanks,
}  # fmt: skip
