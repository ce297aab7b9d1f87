"""Moves the keys of a 1.x or 2.x recipe to where `Recipe` has them. Each value keeps its line."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from orchestrator.importers.readers.sources import line_of
from orchestrator.importers.readers.srtctl.schema import yaml_typed
from orchestrator.spec.diagnostics import InputError, nearest
from orchestrator.spec.yaml.node import Bare, YamlNode, nest_under

# The keys below these are spelt otherwise in a 1.x recipe.
RENAMED_SECTIONS = ("roles", "engine", "services", "dynamo.source")

_ROLES_IN_BACKEND = {"prefill": "prefill", "decode": "decode", "agg": "aggregated"}
_STORE = "backend.mooncake_kv_store"
# This maps each 1.x key that belongs to no role to its place in 2.x. Children go before parents.
_MOVES = {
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
# Each of these 1.x switches gives the listed sections a node of their own.
_DEDICATED_NODE_SWITCHES = {
    "infra.etcd_nats_dedicated_node": ("services.etcd", "services.nats"),
    "frontend.dedicated_node": ("frontend",),
    "benchmark.client_dedicated_node": ("benchmark",),
}
_SERVICE_TYPES = {"etcd": "etcd", "nats": "nats", "mooncake": "mooncake-master"}


def upgrade_recipe(recipe: YamlNode) -> YamlNode:
    """Return an srtctl recipe of format 1 or 2 in the one form that `Recipe` validates."""
    schema = _value_at(recipe, "schema")
    if schema == "2" or (schema is None and recipe.has("roles")):
        return _key_services_by_name(recipe)
    if schema in ("1", None):
        return _upgrade_first_schema(recipe)
    message = f"has schema {schema}, and orch reads 1 and 2"
    raise InputError.of("bad-value", message, "Upgrade orch.", line_of(recipe, "schema"))


def _key_services_by_name(recipe: YamlNode) -> YamlNode:
    services = _get(recipe, "services")
    if not services or not isinstance(services.value, list):
        return recipe
    by_name = {}
    for number, service in enumerate(services.value):
        by_name[str(_value_at(service, "name", f"service-{number}"))] = service
    return _set(recipe, "services", replace(services, value=by_name))


def _upgrade_first_schema(recipe: YamlNode) -> YamlNode:
    recipe = _expand_kv_events_switch(recipe)
    frontend = _get(recipe, "frontend.type")
    if frontend and frontend.value == "sglang":  # In 2.x, "sglang" means that there is no router.
        recipe = _set(recipe, "frontend.type", replace(frontend, value="sglang-router"))

    engine = _value_at(recipe, "backend.type", "sglang")
    moves = dict(_role_moves(str(engine))) | _MOVES
    _refuse_misspelt_keys(recipe, moves)
    for old_key, new_key in moves.items():
        if moved := _get(recipe, old_key):
            recipe = _remove(recipe, old_key)
            if moved.value is not None:
                recipe = _set(recipe, new_key, moved)

    recipe = _upgrade_dedicated_nodes(recipe)
    for name, kind in _SERVICE_TYPES.items():
        if service := _get(recipe, f"services.{name}"):
            recipe = _set(recipe, f"services.{name}.type", replace(service, value=kind))
    for emptied in ("infra", f"engine.{engine}_config", "engine.kv_events_config"):
        section = _get(recipe, emptied)
        if section and not section.value:
            recipe = _remove(recipe, emptied)
    return recipe


def _expand_kv_events_switch(recipe: YamlNode) -> YamlNode:
    """Rewrite an srtctl recipe's plain `kv_events_config: true` as true for prefill and decode."""
    key = "backend.kv_events_config"
    switch = _get(recipe, key)
    if not (switch and isinstance(switch.value, Bare)):
        return recipe
    return _set(recipe, key, replace(switch, value={"prefill": switch, "decode": switch}))


def _role_moves(engine: str) -> Iterator[tuple[str, str]]:
    """Yield each per-role key of an srtctl 1.x recipe, with the dotted key that it has in 2.x."""
    for role, in_backend in _ROLES_IN_BACKEND.items():
        yield f"resources.{role}_nodes", f"roles.{role}.nodes"
        yield f"resources.{role}_workers", f"roles.{role}.workers"
        yield f"resources.gpus_per_{role}", f"roles.{role}.gpus"
        yield f"backend.{in_backend}_environment", f"roles.{role}.env"
        yield f"backend.{in_backend}_extra_args", f"roles.{role}.extra_args"
        yield f"backend.{engine}_config.{in_backend}", f"roles.{role}.args"
        yield f"backend.kv_events_config.{in_backend}", f"roles.{role}.kv_events"


def _refuse_misspelt_keys(recipe: YamlNode, dotted_keys: Collection[str]) -> None:
    """Raise an error for a key of `resources` or `backend` that is nearly one of `dotted_keys`.

    A warning would not do, since the launch would differ without the key. srtctl refuses it too.
    """
    for section in ("resources", "backend"):
        known = {key.split(".")[1] for key in dotted_keys if key.startswith(f"{section}.")}
        keys = _value_at(recipe, section)
        if not isinstance(keys, dict):
            continue
        for key in keys:
            if key in known:
                continue
            if similar := nearest(key, known, cutoff=0.93):
                message, remedy = f"{key} is not a key of a recipe", f'Did you mean "{similar}"?'
                raise InputError.of("unknown-key", message, remedy, line_of(recipe, section, key))


def _upgrade_dedicated_nodes(recipe: YamlNode) -> YamlNode:
    for key, sections in _DEDICATED_NODE_SWITCHES.items():
        switch = _get(recipe, key)
        if not switch:
            continue
        recipe = _remove(recipe, key)
        if yaml_typed(switch.value) is True:
            dedicated = replace(switch, value="dedicated")
            for section in sections:
                recipe = _set(recipe, f"{section}.placement.node", dedicated)
    return recipe


def _get(node: YamlNode, dotted_key: str) -> YamlNode | None:
    return node.child(*dotted_key.split("."))


def _value_at(node: YamlNode, dotted_key: str, default: object = None) -> object:
    child = _get(node, dotted_key)
    return child.value if child else default


def _set(node: YamlNode, dotted_key: str, value: YamlNode) -> YamlNode:
    return replace(node.overlay(nest_under(dotted_key.split("."), value)), line=node.line)


def _remove(node: YamlNode, dotted_key: str) -> YamlNode:
    return node.without(*dotted_key.split("."))
