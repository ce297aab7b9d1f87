"""Turns nodes into JSON and back, with each secret left in an environment variable."""

import os
from collections.abc import Iterable
from typing import Any

from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.secrets.environment import FromEnv, can_hide
from orchestrator.spec.secrets.marks import EnvValue, Marker, as_template, restore_secrets
from orchestrator.spec.secrets.recognition import distinctive_secrets, is_secret
from orchestrator.spec.yaml.node import Bare, Formula, YamlNode

# The first character of a frozen scalar says what kind it is.
_TEXT, _BARE, _FORMULA, _FROM_ENV, _FORMULA_FROM_ENV = "'", "=", "!", "$", "%"

_Path = tuple[str | int, ...]


class NodeSerializer:
    """Turns nodes into JSON. It takes them all at first, since one may quote another's secret."""

    def __init__(self, nodes: Iterable[YamlNode]) -> None:
        self._marker = _EnvironmentMarker()
        self._read: dict[str, str] = {}
        for node in nodes:
            self.frozen(node)
        self._marker = _EnvironmentMarker(distinctive_secrets(self._marker.credentials))

    @property
    def env(self) -> dict[str, str]:
        """What must be in the environment when the nodes are thawed."""
        return self._read | self._marker.secrets

    def frozen(self, node: YamlNode) -> dict[str, Any]:
        marked = self._marker.in_data("", self._texts(node, ()))
        return {"file": node.file, "tree": _tree(node, marked, ())}

    def _texts(self, node: YamlNode, path: _Path) -> Any:
        """Gives the node's plain data, with a mark for each variable that `!env` read."""
        value = node.value
        if isinstance(value, dict):
            return {key: self._texts(child, (*path, key)) for key, child in value.items()}
        if isinstance(value, list):
            return [self._texts(child, (*path, index)) for index, child in enumerate(value)]
        text = node.text
        if isinstance(text, FromEnv) and can_hide(path):
            self._read |= text.values
            return Marker().in_template(EnvValue.of(text))
        return None if text is None else str(text)


class _EnvironmentMarker(Marker):
    """Prefers a variable that holds the secret already, and takes none that holds another value."""

    def __init__(self, copied: Iterable[str] = ()) -> None:
        super().__init__(os.environ, copied)

    def mark(self, secret: str, wanted: str) -> str:
        holding = [name for name, value in os.environ.items() if value == secret]
        # Any variable may hold a plain word by chance.
        fitting = [
            name for name in holding if distinctive_secrets([secret]) or is_secret(name, secret)
        ]
        return super().mark(secret, fitting[0] if fitting and wanted not in holding else wanted)


def _tree(node: YamlNode, marked: Any, path: _Path) -> list[Any]:
    value: Any = node.value
    if isinstance(value, dict):
        pairs = zip(value.items(), marked.items(), strict=True)
        value = {key: _tree(child, own, (*path, name)) for (name, child), (key, own) in pairs}
    elif isinstance(value, list):
        value = [_tree(child, marked[n], (*path, n)) for n, child in enumerate(value)]
    elif isinstance(value, Formula) and value.from_env and can_hide(path):
        value = _FORMULA_FROM_ENV + as_template(marked)
    elif isinstance(value, FromEnv) and can_hide(path):
        value = _FROM_ENV + as_template(marked)
    elif value is not None:
        value = {Formula: _FORMULA, Bare: _BARE}.get(type(value), _TEXT) + marked
    return [value, node.line]


def deserialize_node(frozen: dict[str, Any]) -> YamlNode:
    return _node(frozen["tree"], frozen["file"])


def _node(tree: list[Any], file: str) -> YamlNode:
    value, line = tree
    try:
        if isinstance(value, dict):
            value = {
                restore_secrets(key, os.environ): _node(child, file) for key, child in value.items()
            }
        elif isinstance(value, list):
            value = [_node(child, file) for child in value]
        elif value is not None:
            value = _scalar(value[0], value[1:])
    except KeyError as error:
        name = error.args[0]
        remedy = (
            f"It stands for a secret, which was not stored. Export {name} where orch runs, "
            "or give the topology and its options again."
        )
        origin = Origin(file, line)
        raise InputError.of("unset-variable", f"${name} is not set", remedy, origin) from None
    return YamlNode(value, file, line)


def _scalar(kind: str, marked: str) -> str | Formula:
    if kind in (_FROM_ENV, _FORMULA_FROM_ENV):
        text = FromEnv.read(marked, is_expression=kind == _FORMULA_FROM_ENV)
        return text if kind == _FROM_ENV else Formula(str(text), text)
    plain = restore_secrets(marked, os.environ)
    return Formula(plain) if kind == _FORMULA else Bare(plain) if kind == _BARE else plain
