"""Rules for Dynamo's own settings."""

from collections.abc import Iterator

from orchestrator.adapters.engines.settings import GroupSettings, each_complete_group, json_flag
from orchestrator.adapters.frontends.dynamo.ranks import KV_EVENTS
from orchestrator.adapters.frontends.dynamo.release import release_of
from orchestrator.spec.plan import Key, show_value
from orchestrator.spec.plan.rules import Draft, Finding, rule, whole

_PLANE = Key("env", "DYN_REQUEST_PLANE")
_SET_THE_PLANE = "Remove it, and set frontend.request_plane."


@rule("dynamo-version", "error", "Dynamo's argument parsers", whole)
def dynamo_version(draft: Draft) -> Iterator[Finding]:
    """Dynamo's flags changed before 0.8, and it has had a choice of event plane since 0.9.

    Before 1.0, vLLM's second node either refuses --headless or waits for ever.
    """
    spec, node = draft.plan.frontend_spec, draft.topology.node
    if release_of(spec) < (0, 8):
        message = f"orch cannot wire Dynamo {spec.version}"
        yield Finding(message, "Use 0.8 or later.", node.origin("frontend", "version"))
    elif release_of(spec) < (0, 9) and spec.event_plane == "zmq":
        message = f"Dynamo {spec.version} sends events only over NATS"
        yield Finding(message, "Remove it.", node.origin("frontend", "event_plane"))
    is_spread = any(worker.ranks[1:] for worker in draft.plan.workers)
    if is_spread and draft.plan.engine == "vllm" and release_of(spec) < (1,):
        message = f"Dynamo {spec.version} cannot join the processes of a vLLM worker"
        remedy = "Use 1.0 or later, or workers of one process each."
        yield Finding(message, remedy, node.origin("frontend", "version"))


@rule("plane-mismatch", "warning", "Dynamo's argument parsers", whole)
def plane_mismatch(draft: Draft) -> Iterator[Finding]:
    """Workers take the request plane from their flag, and the front end from this variable."""
    plane = draft.plan.frontend_spec.request_plane
    for setting in draft.plan.router_settings:
        if setting.key == _PLANE and setting.value not in (None, plane):
            message = f"{_PLANE} is {show_value(setting.value)}, and the workers use {plane}"
            yield Finding(message, _SET_THE_PLANE, setting.origin)
    for setting in filter(None, (group.active.get(_PLANE) for group in draft.plan.groups)):
        if setting.value != plane:
            message = f"{_PLANE} is {show_value(setting.value)}, and the workers' flag is {plane}"
            yield Finding(message, _SET_THE_PLANE, setting.origin)


@rule("events-port-shared", "error", "the addresses in the plan", each_complete_group)
def events_port_shared(worker: GroupSettings) -> Iterator[Finding]:
    """Of two workers on one host that publish KV events on one port, the second cannot bind."""
    endpoint = str(json_flag(worker.group, KV_EVENTS).get("endpoint"))
    if "*" in endpoint and len({rank.host for rank in worker.ranks}) < len(worker.ranks):
        message = f"{worker.role} workers share a host, and each would bind {endpoint}"
        remedy = "Remove endpoint, and each gets a port of its own."
        yield Finding(message, remedy, worker.origin(KV_EVENTS))
