"""Stores YAML nodes as JSON and reads them back, without storing their secrets.

A queued job or a resumed run reads the user's files from this form. Each secret is replaced by the
name of an environment variable, which must be set when the nodes are read back.
"""

import os
from collections.abc import Iterable
from typing import Any

from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.secrets.environment import FromEnv, can_hide
from orchestrator.spec.secrets.marks import EnvValue, Marker, as_template, restore_secrets
from orchestrator.spec.secrets.recognition import distinctive_secrets, is_secret
from orchestrator.spec.yaml.node import Bare, Formula, YamlNode

# The first character of a stored scalar says what kind of scalar it is.
_TEXT = "'"
_BARE = "="
_FORMULA = "!"
_FROM_ENV = "$"
_FORMULA_FROM_ENV = "%"

_KeyPath = tuple[str | int, ...]


class NodeSerializer:
    """Turns YAML nodes into JSON data in which variables stand for the secrets.

    The constructor takes all the nodes that will be serialized, because one node may repeat a
    secret that can only be recognised in another.
    """

    def __init__(self, nodes: Iterable[YamlNode]) -> None:
        self._marker = _EnvironmentMarker()
        self._env_values: dict[str, str] = {}  # The variables that `!env` read.
        for node in nodes:
            self.serialize(node)
        self._marker = _EnvironmentMarker(distinctive_secrets(self._marker.credentials))

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that must be set for the nodes to be deserialized."""
        return self._env_values | self._marker.secrets

    def serialize(self, node: YamlNode) -> dict[str, Any]:
        marked = self._marker.in_data("", self._mark_env_values(node, ()))
        return {"file": node.file, "tree": _encode_tree(node, marked, ())}

    def _mark_env_values(self, node: YamlNode, path: _KeyPath) -> Any:
        """Return a YAML node as plain data, with a placeholder for each variable that `!env` read.

        A key that is always shown, such as the model or the image, keeps its real value.
        """
        value = node.value
        if isinstance(value, dict):
            return {key: self._mark_env_values(child, (*path, key)) for key, child in value.items()}
        if isinstance(value, list):
            return [
                self._mark_env_values(child, (*path, index)) for index, child in enumerate(value)
            ]
        text = node.text
        if isinstance(text, FromEnv) and can_hide(path):
            self._env_values |= text.values
            return Marker().in_template(EnvValue.of(text))
        return None if text is None else str(text)


class _EnvironmentMarker(Marker):
    """A Marker that prefers an environment variable which already holds the secret.

    The marker never chooses a variable that has another value in the environment.
    """

    def __init__(self, copied: Iterable[str] = ()) -> None:
        super().__init__(os.environ, copied)

    def mark(self, secret: str, wanted: str) -> str:
        holders = [name for name, value in os.environ.items() if value == secret]
        if wanted in holders:
            return super().mark(secret, wanted)
        # An unrelated variable may hold an ordinary word by chance, so its name must also fit.
        related = (
            name for name in holders if distinctive_secrets([secret]) or is_secret(name, secret)
        )
        return super().mark(secret, next(related, wanted))


def _encode_tree(node: YamlNode, marked: Any, path: _KeyPath) -> list[Any]:
    """Encode a node as [value, line]. `marked` is its plain data, with the secrets replaced."""
    value: Any = node.value
    if isinstance(value, dict):
        value = {
            marked_key: _encode_tree(child, marked[marked_key], (*path, key))
            for (key, child), marked_key in zip(value.items(), marked, strict=True)
        }
    elif isinstance(value, list):
        value = [
            _encode_tree(child, marked[index], (*path, index)) for index, child in enumerate(value)
        ]
    elif isinstance(value, Formula) and value.from_env and can_hide(path):
        value = _FORMULA_FROM_ENV + as_template(marked)
    elif isinstance(value, FromEnv) and can_hide(path):
        value = _FROM_ENV + as_template(marked)
    elif value is not None:
        value = {Formula: _FORMULA, Bare: _BARE}.get(type(value), _TEXT) + marked
    return [value, node.line]


def deserialize_node(document: dict[str, Any]) -> YamlNode:
    """Rebuild a node that NodeSerializer stored, and read its secrets from the environment."""
    return _decode_tree(document["tree"], document["file"])


def _decode_tree(tree: list[Any], file: str) -> YamlNode:
    value, line = tree
    try:
        if isinstance(value, dict):
            value = {
                restore_secrets(key, os.environ): _decode_tree(child, file)
                for key, child in value.items()
            }
        elif isinstance(value, list):
            value = [_decode_tree(child, file) for child in value]
        elif value is not None:
            value = _decode_scalar(value[0], value[1:])
    except KeyError as error:
        name = error.args[0]
        remedy = (
            "The variable holds a secret, which orch did not store. "
            f"Export {name} in the shell that runs orch, "
            "or give the topology and its options again."
        )
        origin = Origin(file, line)
        raise InputError.of("unset-variable", f"${name} is not set", remedy, origin) from None
    return YamlNode(value, file, line)


def _decode_scalar(kind: str, stored: str) -> str | Formula:
    if kind == _FROM_ENV:
        return FromEnv.read(stored)
    if kind == _FORMULA_FROM_ENV:
        expression = FromEnv.read(stored, is_expression=True)
        return Formula(str(expression), expression)
    text = restore_secrets(stored, os.environ)
    if kind == _FORMULA:
        return Formula(text)
    return Bare(text) if kind == _BARE else text
