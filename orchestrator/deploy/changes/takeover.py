"""Checks that the user really means to change or adopt the running deployment of a given name."""

import json
import os
import shlex
from collections.abc import Iterator

from orchestrator.deploy.records import DeploymentRecord
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import Diagnostic, InputError
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan.secrets import mask_message
from orchestrator.spec.yaml.node import YamlNode


def refuse_replacement(
    running: DeploymentRecord, wanted: DeploymentRecord, *, has_lost_hosts: bool
) -> None:
    """Raise if `wanted` has the running deployment's name, but looks like another deployment.

    A deployment that has lost hosts may move to wholly different ones.
    """
    if wanted.belongs_to_a_run:
        return  # A run has already checked that it started this deployment.
    remedy = (
        f"To start this beside it, add --set name=OTHER. To replace it, {_how_to_stop(running)}."
    )
    other_file = _other_topology_file(running, wanted)
    is_on_other_hosts = set(running.plan.hosts).isdisjoint(wanted.cluster.hosts)
    if wanted.simulated and not running.simulated:
        problem = "and --sim would replace it with simulated workers"
    elif is_on_other_hosts and not running.simulated and not has_lost_hosts:
        problem = f"on {running.plan.hosts[0]}, and this cluster has none of the hosts that it uses"
    elif other_file:
        problem = f"and was started from {other_file}, which is another file"
        remedy = (
            "To start this beside it, add --set name=OTHER. "
            f"To change it to this file, add --set name={shlex.quote(running.name)}."
        )
    else:
        return
    raise InputError.of("already-up", f"{running.key} is already up {problem}", remedy)


def refuse_adoption(running: DeploymentRecord, folder: RunFolder, *, resume: bool) -> None:
    """Raise unless the run in `folder` is being resumed, and has itself left this deployment up.

    A run stops its deployment when it ends, so it must never adopt one that it did not start.
    """
    owner = running.starter.run_folder if running.starter else ""
    if running.starter:
        is_own = owner == os.path.realpath(folder.path)
    else:  # Earlier releases did not record which run started a deployment.
        is_own = running.belongs_to_a_run and folder.request.exists()
    if resume and is_own:
        return
    message = f"{running.key} is {'still' if resume else 'already'} up"
    if not is_own:
        message += ", and this run did not start it"
    if owner:
        choice = f"To continue the run that left it up, add --resume --out {shlex.quote(owner)}."
    else:
        choice = "To measure it, use `orch sweep`. To run beside it, add --set name=OTHER."
    raise InputError.of("already-up", message, f"{choice} Otherwise, {_how_to_stop(running)}.")


def override_values(topology: LayeredTopology) -> dict[str, str]:
    """Return each value that --set or another option has put in the topology, by dotted key."""
    values = {}
    for override in topology.overrides:
        for path in _leaf_paths(override.node):
            if node := topology.node.child(*path):
                values[".".join(path)] = _value_text(node)
    return values


def forgotten_override_warnings(
    running: DeploymentRecord, wanted: LayeredTopology
) -> list[Diagnostic]:
    """Warn if the new topology drops a value that --set gave when the deployment was started.

    A value is not dropped if its key is set again, or if the file now has the same value.
    """
    set_again = override_values(wanted)
    dropped = []
    for key, text in running.options.items():
        node = wanted.node.child(*key.split("."))
        new_text = _value_text(node) if node else "null"
        if key not in set_again and text != new_text:
            dropped.append(mask_message(running.plan, f"{key}={text}"))
    if not dropped:
        return []
    message = (
        f"this command undoes values that an earlier --set or option set: {', '.join(dropped)}"
    )
    return [Diagnostic("warning", "undoes-option", message, "To keep them, pass them again.")]


def _other_topology_file(running: DeploymentRecord, wanted: DeploymentRecord) -> str:
    """Return the running deployment's topology file if the wanted one is from another, else "".

    Only deployments that are named after their files count, and a file that is gone does not.
    """
    if not (running.starter and wanted.starter and wanted.starter.named_after):
        return ""
    path = running.starter.named_after
    was_moved = not os.path.exists(path)
    return "" if was_moved or path == wanted.starter.named_after else path


def _how_to_stop(running: DeploymentRecord) -> str:
    return f"first run `orch down --name {shlex.quote(running.key)}`"


def _leaf_paths(node: YamlNode) -> Iterator[tuple[str, ...]]:
    """Yield the keys that lead to each value under this node that is not a map."""
    if not isinstance(node.value, dict):
        yield ()
        return
    for key, child in node.value.items():
        for rest in _leaf_paths(child):
            yield (key, *rest)


def _value_text(node: YamlNode) -> str:
    return str(node.value) if isinstance(node.value, str) else json.dumps(node.plain(), default=str)
