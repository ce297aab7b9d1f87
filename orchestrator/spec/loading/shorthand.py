"""Expands the short forms that users may write, so that files can be merged key by key."""

from dataclasses import replace

from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.yaml.node import YamlNode, nest_under
from orchestrator.spec.yaml.reader import MAX_DEPTH


def expand_frontend(root: YamlNode) -> YamlNode:
    """Rewrite `frontend: dynamo` as `frontend: {type: dynamo}`, so that keys can be added to it."""
    frontend = root.child("frontend")
    if not (frontend and isinstance(frontend.value, str)):
        return root
    return replace(root.overlay(nest_under(["frontend", "type"], frontend)), line=root.line)


def nest_dotted_keys(root: YamlNode) -> YamlNode:
    """Rewrite each top-level key with dots, so that `decode.mtp: 1` becomes `decode: {mtp: 1}`.

    Raise InputError if the file also sets the same key in another way.
    """
    undotted = {key: child for key, child in root.entries.items() if "." not in key}
    result = replace(root, value=undotted)
    for key, child in root.entries.items():
        if key in undotted:
            continue
        path = key.split(".")
        if not all(path) or len(path) > MAX_DEPTH:
            remedy = "Give a key such as decode.workers."
            raise InputError.of(
                "unknown-key", "is not a valid dotted key", remedy, root.origin(key)
            )
        if path[0] == "matrix":  # The name of a matrix's axis is itself a dotted key.
            path = ["matrix", key.partition(".")[2]]
        if path[0] == "frontend":
            result = expand_frontend(result)
        addition = nest_under(path, child)
        if earlier := _find_clash(result, addition):
            message = f"is given twice, also on line {earlier.line}"
            raise InputError.of("duplicate-key", message, "Keep one of them.", root.origin(key))
        result = result.overlay(addition)
    return replace(result, line=root.line)


def _find_clash(first: YamlNode, second: YamlNode) -> YamlNode | None:
    """Return a node of `first` that merging `second` on top would replace, or None."""
    if not (isinstance(first.value, dict) and isinstance(second.value, dict)):
        return first
    shared = (key for key in second.value if key in first.value)
    clashes = (_find_clash(first.value[key], second.value[key]) for key in shared)
    return next(filter(None, clashes), None)
