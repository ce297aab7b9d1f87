"""Brings a recipe of either schema into the shape of `Recipe`. Each value keeps its line."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from orchestrator.importers.source import line
from orchestrator.importers.srtctl.values import typed
from orchestrator.spec.diagnostics import InputError, nearest
from orchestrator.spec.yaml.node import Bare, YamlNode, nest_under

_MODES = {"prefill": "prefill", "decode": "decode", "agg": "aggregated"}
_STORE = "backend.mooncake_kv_store"
# Each key of 1.x that is not a role's, and where 2.x has it.
_MOVED = {
    f"{_STORE}.env": "services.mooncake.worker_env",
    f"{_STORE}.master_extra_args": "services.mooncake.args",
    f"{_STORE}.store_config": "services.mooncake.options.store_config",
    _STORE: "services.mooncake",
    "infra.nats_max_payload_mb": "services.nats.options.max_payload_mb",
    "dynamo.version": "dynamo.source.pypi",
    "dynamo.wheel": "dynamo.source.wheel",
    "dynamo.hash": "dynamo.source.rev",
    "frontend.orchestrator_placement": "frontend.placement.node",
    "benchmark.client_placement": "benchmark.placement.node",
    "backend": "engine",
}
_DEDICATED = {
    "infra.etcd_nats_dedicated_node": ("services.etcd", "services.nats"),
    "frontend.dedicated_node": ("frontend",),
    "benchmark.client_dedicated_node": ("benchmark",),
}
_SERVICE_TYPES = {"etcd": "etcd", "nats": "nats", "mooncake": "mooncake-master"}


def in_one_shape(node: YamlNode) -> YamlNode:
    schema = found.value if (found := _at(node, "schema")) else None
    if schema == "2" or (schema is None and node.has("roles")):
        return _with_named_services(node)
    if schema in ("1", None):
        return _upgraded(node)
    message = f"has schema {schema}, and orch reads 1 and 2"
    raise InputError.of("bad-value", message, "Upgrade orch.", line(node, "schema"))


def _with_named_services(node: YamlNode) -> YamlNode:
    if not (listed := _at(node, "services")) or not isinstance(listed.value, list):
        return node
    named = {
        str(name.value if (name := _at(each, "name")) else f"service-{number}"): each
        for number, each in enumerate(listed.value)
    }
    return _set(node, "services", replace(listed, value=named))


def _upgraded(node: YamlNode) -> YamlNode:
    node = _with_role_events(node)
    if (frontend := _at(node, "frontend.type")) and frontend.value == "sglang":
        node = _set(node, "frontend.type", replace(frontend, value="sglang-router"))
    engine = found.value if (found := _at(node, "backend.type")) else "sglang"
    moves = dict(_role_moves(str(engine))) | _MOVED
    _refuse_misspelt(node, moves)
    for old, new in moves.items():
        if found := _at(node, old):
            node = node.without(*old.split("."))
            node = node if found.value is None else _set(node, new, found)
    node = _with_placements(node)
    for name, kind in _SERVICE_TYPES.items():
        if found := _at(node, f"services.{name}"):
            node = _set(node, f"services.{name}.type", replace(found, value=kind))
    for emptied in ("infra", f"engine.{engine}_config", "engine.kv_events_config"):
        if (found := _at(node, emptied)) and not found.value:
            node = node.without(*emptied.split("."))
    return node


def _refuse_misspelt(node: YamlNode, keys: Collection[str]) -> None:
    """Without such a key the launch would be another, and srtctl refuses the recipe too."""
    for section in ("resources", "backend"):
        known = {key.split(".")[1] for key in keys if key.startswith(f"{section}.")}
        given = found.value if (found := _at(node, section)) else None
        for key in given if isinstance(given, dict) else ():
            if key not in known and (meant := nearest(key, known, cutoff=0.93)):
                message, remedy = f"{key} is no key of a recipe", f'Did you mean "{meant}"?'
                raise InputError.of("unknown-key", message, remedy, line(node, section, key))


def _with_placements(node: YamlNode) -> YamlNode:
    for old, owners in _DEDICATED.items():
        if found := _at(node, old):
            node = node.without(*old.split("."))
            for owner in owners if typed(found.value) is True else ():
                node = _set(node, f"{owner}.placement.node", replace(found, value="dedicated"))
    return node


def _role_moves(engine: str) -> Iterator[tuple[str, str]]:
    for role, mode in _MODES.items():
        yield f"resources.{role}_nodes", f"roles.{role}.nodes"
        yield f"resources.{role}_workers", f"roles.{role}.workers"
        yield f"resources.gpus_per_{role}", f"roles.{role}.gpus"
        yield f"backend.{mode}_environment", f"roles.{role}.env"
        yield f"backend.{mode}_extra_args", f"roles.{role}.extra_args"
        yield f"backend.{engine}_config.{mode}", f"roles.{role}.args"
        yield f"backend.kv_events_config.{mode}", f"roles.{role}.kv_events"


def _with_role_events(node: YamlNode) -> YamlNode:
    """A bare switch stands for prefill and decode, and not for an aggregated worker."""
    events = _at(node, key := "backend.kv_events_config")
    if not (events and isinstance(events.value, Bare)):
        return node
    return _set(node, key, replace(events, value={"prefill": events, "decode": events}))


def _at(node: YamlNode, dotted: str) -> YamlNode | None:
    return node.child(*dotted.split("."))


def _set(node: YamlNode, dotted: str, value: YamlNode) -> YamlNode:
    return replace(node.overlay(nest_under(dotted.split("."), value)), line=node.line)
