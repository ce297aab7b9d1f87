"""One topology file that compiles to a given plan, with no recipe and no override behind it."""

import contextlib
import json
from typing import Any

from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Plan, Setting, show_value
from orchestrator.spec.plan import marking as places
from orchestrator.spec.plan.marking import PlanMarker
from orchestrator.spec.schema.parallel import Parallel
from orchestrator.spec.secrets.marks import (
    MARK_PATTERN,
    Marker,
    escape_depth,
    has_marks,
    mask_marks,
)
from orchestrator.spec.yaml.node import Formula, YamlNode
from orchestrator.spec.yaml.writer import write_yaml

_SECTIONS = {"flag": "flags", "env": "env", "limit": "limits", "config": "config"}
_OF_A_ROLE = ("replicas", "hosts", "dedicated", "setup", "wrapper")
_OF_A_SERVICE = ("command", "port", "health", "worker_env", "image", "setup", "host", "dedicated")


def flatten(plan: Plan, topology: LayeredTopology, *, keep_secrets: bool) -> str:
    """Formulas stay formulas. Without `keep_secrets`, each is to be read from the environment."""
    marker = None if keep_secrets else PlanMarker(plan)
    plan = marker.plan() if marker else plan
    plain = {"description", "engine", "model", "image", "mode", "packing", "observe"}
    plain |= {"startup_timeout", "hang_timeout", "sized_for", "eval", "labels", "frontend", "slurm"}
    document: dict[str, Any] = {"name": plan.name, "engine_version": plan.engine_version}
    document |= topology.spec.model_dump(mode="json", include=plain, exclude_unset=True)
    layers = (*topology.files, *topology.overrides)
    document["waive"] = [code for layer in layers for code in layer.spec.waive]
    document["sweep"] = plan.sweep.model_dump(mode="json", exclude_defaults=True)
    for group in plan.groups:
        parallel = Parallel(group.layout, group.gpus, group.mixed).written
        document[group.role] = {"workers": group.workers, "parallel": parallel, "mtp": group.mtp}
    document |= _as_written(topology.node, marker, "setup", "wrapper")
    for role, settings in plan.settings.items():
        if role in plan.service_settings:
            block = document.setdefault("services", {}).setdefault(role, {})
            block |= _as_written(topology.node.child("services", role), marker, *_OF_A_SERVICE)
        else:
            block = document.setdefault(role, {})
            block |= {"image": plan.images[role]} if plan.images[role] != plan.image else {}
            block |= _as_written(topology.node.child(role), marker, *_OF_A_ROLE)
        # The engine's defaults have no key. They follow from the layout and the cluster.
        written = (s for s in settings if s.origin.key or (s.value and s.overrode))
        for setting in (s for s in written if not (s.limit or s.is_from_file)):
            section = block.setdefault(_SECTIONS[setting.key.kind], {})
            section[setting.key.name] = _written(setting)
    document |= _as_written(topology.node, None, "model_config")
    if marker:
        _mask_what_nothing_needs(document, marker)
    return write_yaml(document)


def _as_written(node: YamlNode | None, marker: PlanMarker | None, *keys: str) -> dict[str, Any]:
    children = {key: node.child(key) for key in keys if node}
    written = {key: child.plain() for key, child in children.items() if child}
    return {key: marker.written(key, value) if marker else value for key, value in written.items()}


def _mask_what_nothing_needs(document: dict[str, Any], marker: PlanMarker) -> None:
    """No server gets these two keys, so a rerun need not ask for their secrets."""
    if description := document.get("description"):
        given = marker.given(places.DESCRIPTION)
        document["description"] = mask_marks(marker.marker.in_text("", description, given))
    if config := document.get("model_config"):
        document["model_config"] = _without_tokens(config)


def _without_tokens(value: Any) -> Any:
    """Keys are not judged here, since a model's config has many that end in `token` or `key`."""
    if isinstance(value, dict):
        return {key: _without_tokens(child) for key, child in value.items()}
    if isinstance(value, str) and has_marks(marked := Marker().in_text("", value)):
        return mask_marks(marked)
    return value


def _written(setting: Setting) -> object:
    value = setting.value
    if setting.formula:
        return Formula(setting.formula)
    if setting.key.kind == "config":
        return json.loads(show_value(value))
    if isinstance(value, tuple):
        return _word(value[0]) if len(value) == 1 else list(map(_word, value))
    return _word(value) if isinstance(value, str) else value


def _word(text: str) -> object:
    """JSON that has a secret is written as a map, so that the secret is escaped when it is read."""
    if any(map(escape_depth, MARK_PATTERN.finditer(text))):
        with contextlib.suppress(ValueError):
            if isinstance(data := json.loads(text), dict):
                return data
    return text
