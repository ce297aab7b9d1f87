"""Notices an `up` that has forgotten an option with which the deployment was started."""

import json
from collections.abc import Iterator

from orchestrator.deploy.records import DeploymentRecord
from orchestrator.spec.diagnostics import Diagnostic
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan.secrets import mask_message
from orchestrator.spec.yaml.node import YamlNode


def options_in(topology: LayeredTopology) -> dict[str, str]:
    """Gives each value that an option has set, by its dotted key."""
    paths = (path for layer in topology.overrides for path in _paths(layer.node))
    found = ((path, topology.node.child(*path)) for path in paths)
    return {".".join(path): _text(node) for path, node in found if node}


def undone(former: DeploymentRecord, wanted: LayeredTopology) -> Iterator[Diagnostic]:
    """An option is not undone if it is given anew, or if the file has come to say the same."""
    given, lost = options_in(wanted), []
    for key, text in former.options.items():
        now = wanted.node.child(*key.split("."))
        if key not in given and text != (_text(now) if now else "null"):
            lost.append(mask_message(former.plan, f"{key}={text}"))
    if lost:
        message = f"this undoes what an earlier --set or option gave: {', '.join(lost)}"
        yield Diagnostic("warning", "undoes-option", message, "To keep that, give it again.")


def _paths(node: YamlNode) -> Iterator[tuple[str, ...]]:
    if not isinstance(node.value, dict):
        yield ()
        return
    for key, child in node.value.items():
        yield from ((key, *rest) for rest in _paths(child))


def _text(node: YamlNode) -> str:
    return str(node.value) if isinstance(node.value, str) else json.dumps(node.plain(), default=str)
