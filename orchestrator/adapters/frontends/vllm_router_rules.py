"""Rules that find vLLM workers which vllm-router could not join together."""

from collections.abc import Iterator

from orchestrator.adapters.engines.settings import GroupSettings, each_complete_group
from orchestrator.adapters.engines.vllm.connectors import (
    KV_TRANSFER_CONFIG,
    MORIIO,
    NIXL,
    ROUTER_NAMES,
    connector_of,
)
from orchestrator.spec.diagnostics import suggest
from orchestrator.spec.plan.rules import Draft, Finding, rule, whole


@rule("unknown-connector", "error", "vllm-router, src/config/types.rs", each_complete_group)
def unknown_connector(worker: GroupSettings) -> Iterator[Finding]:
    """The router must speak the workers' connector, and orch must know its ports."""
    if (name := connector_of(worker.group)) and name not in ROUTER_NAMES:
        message = f'orch cannot wire the KV connector "{name}"'
        yield Finding(message, suggest(name, ROUTER_NAMES), worker.origin(KV_TRANSFER_CONFIG))


@rule("spans-nodes", "error", "distributed/kv_transfer/kv_connector/v1/moriio", each_complete_group)
def spans_nodes(worker: GroupSettings) -> Iterator[Finding]:
    """vllm-router tells MoRI-IO of one host for each peer, so ranks elsewhere are never reached."""
    if connector_of(group := worker.group) == MORIIO and group.nodes > 1:
        message = f"{group.parallel} spans {group.nodes} nodes, and orch wires MoRI-IO only on one"
        remedy = f"Use more workers of one node each, or {NIXL}."
        yield Finding(message, remedy, worker.draft.topology.node.origin(group.role, "parallel"))


@rule("router-not-in-image", "warning", "docker/Dockerfile and Dockerfile.rocm", whole)
def router_not_in_image(draft: Draft) -> Iterator[Finding]:
    """vLLM's own images do not install vllm-router."""
    router = draft.plan.router if draft.plan.container != "none" else None
    if router and (router.image or "").removeprefix("docker.io/").startswith("vllm/vllm-openai"):
        remedy = "Give the router its own: --set router.image=vllm/vllm-router:v0.1.17"
        origin = draft.topology.node.origin("image")
        yield Finding(f"{router.image} has no vllm-router", remedy, origin)


@rule("one-router", "error", "distributed/kv_transfer/kv_connector/v1/moriio", whole)
def one_router(draft: Draft) -> Iterator[Finding]:
    """Under MoRI-IO a worker registers with one router, so any other would have no workers."""
    if draft.plan.routers[1:] and connector_of(draft.plan.groups[0]) == MORIIO:
        origin = draft.topology.node.origin("router", "replicas")
        yield Finding("MoRI-IO's workers can join only one router", "Give 1.", origin)
