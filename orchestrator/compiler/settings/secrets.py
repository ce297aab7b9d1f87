"""Finds where `!env` has put a value, and the places at which a secret cannot be hidden."""

import functools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence

from orchestrator.compiler.settings.assignments import History
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Setting, show_value
from orchestrator.spec.plan import marking as places
from orchestrator.spec.secrets.environment import FromEnv, can_hide, describe_variables
from orchestrator.spec.secrets.marks import MARK_PATTERN, EnvSetting, EnvValue, Marker, has_marks
from orchestrator.spec.secrets.recognition import is_secret, is_secret_name, variable_for
from orchestrator.spec.yaml.node import Formula

_PLACES = {
    "setup": places.SETUP,
    "wrapper": places.WRAPPER,
    "command": places.COMMAND,
    "aiperf_args": places.AIPERF_ARGS,
    "container_args": places.CONTAINER_ARGS,
    "description": places.DESCRIPTION,
}
_FLAG_IN_A_FORMULA = re.compile(r"""flag\(\s*["']([^"']*)["']""")


def settings_from_env(
    topology: LayeredTopology,
    cluster: ClusterFile,
    histories: Mapping[str, History],
    settings: Mapping[str, Sequence[Setting]],
) -> tuple[EnvSetting, ...]:
    """Lists each value that `!env` gave, with its place. `settings` are by role or service."""
    given = [*topology.from_env, *_credentials_in_container_args(cluster)]
    layers = [layer.node for layer in (*topology.files, *topology.overrides)]
    read: dict[Origin, list[tuple[bool, EnvValue]]] = {}
    for node in (*layers, cluster.node):
        plain = node.plain()
        for path, text in node.texts():
            if not (isinstance(text, FromEnv) and can_hide(path)):
                continue
            is_formula = isinstance(functools.reduce(operator.getitem, path, plain), Formula)
            values = [EnvValue.of(text), *(_variables_of(text) if is_formula else ())]
            if place := _place_at(path):
                given += [EnvSetting("", place, value) for value in values]
            for length in range(1, len(path) + 1):
                is_whole = length == len(path) and not is_formula
                read.setdefault(node.origin(*path[:length]), []).extend(
                    (is_whole, value) for value in values
                )
    for owner, own_settings in settings.items() if read else ():
        in_force = {setting.key: setting.origin for setting in own_settings}
        for key, assignments in histories[owner].items():
            for origin in (assignment.origin for assignment in assignments):
                is_in_force = origin == in_force.get(key)
                given += [
                    EnvSetting(owner, places.place_of(key), value, is_whole and is_in_force)
                    for is_whole, value in read.get(origin, ())
                ]
        given += list(_computed(owner, own_settings, given))
    return tuple(given)


def _credentials_in_container_args(cluster: ClusterFile) -> Iterator[EnvSetting]:
    """A plan has these words joined, and only a word's own end says where its credential ends."""
    marker, words = Marker(), cluster.spec.container_args
    for word, marked in zip(words, marker.in_words(words), strict=True):
        if has_marks(marked):
            template = MARK_PATTERN.sub(r"${\g<variable>}", marked.replace("${", "$${"))
            yield EnvSetting("", places.CONTAINER_ARGS, EnvValue(word, template, marker.secrets))


def _variables_of(text: FromEnv) -> list[EnvValue]:
    """An expression's result has its variables' values in it, and not its own text."""
    return [EnvValue(value, f"${{{name}}}", {name: value}) for name, value in text.values.items()]


def _place_at(path: Sequence[str | int]) -> str:
    """Names the place if it is no setting. A service's `worker_env` goes by each variable."""
    if len(path) > 3 and path[0] == "services" and path[2] == "worker_env":
        return str(path[3])
    keys = path[2:] if path[0] == "services" else path
    key = next((key for key in keys if can_hide([key])), "")
    return _PLACES.get(str(key), "")


def _computed(
    owner: str, settings: Sequence[Setting], given: Sequence[EnvSetting]
) -> Iterator[EnvSetting]:
    """What an expression makes of a secret flag is secret too."""
    flags = {variable_for(x.name[2:]): x.value for x in given if x.owner == owner and x.is_whole}
    for setting in settings:
        named = map(variable_for, _FLAG_IN_A_FORMULA.findall(setting.formula))
        if source := next((flags[name] for name in named if name in flags), None):
            text, variable = show_value(setting.value), variable_for(setting.key.name)
            value = EnvValue(text, f"${{{variable}}}", {variable: text})
            if source.text and source.text in text and not source.text.isdecimal():
                pieces = (piece.replace("${", "$${") for piece in text.split(source.text))
                value = EnvValue(text, source.template.join(pieces), source.values)
            yield EnvSetting(owner, places.place_of(setting.key), value, is_whole=True)


def check_shown_keys(topology: LayeredTopology, cluster: ClusterFile) -> list[Diagnostic]:
    """Raises InputError for a credential under a key that orch must show. Notes an `!env` there."""
    errors, notes = [], []
    for node in (topology.node, cluster.node):
        for path, text in node.texts():
            if can_hide(path) or path[0] == "model_config":
                continue
            variables = text.values if isinstance(text, FromEnv) else {}
            is_named_so = any(is_secret_name(name, is_sure=True) for name in variables)
            if (is_named_so and not text.startswith("/")) or is_secret("", text):
                message = "has a secret, and orch cannot keep this key out of results and commands"
                remedy = "Give the secret under env instead, as `NAME: !env NAME`."
                errors.append(
                    Diagnostic("error", "secret-shown", message, remedy, node.origin(*path))
                )
            elif variables:
                message = f"{describe_variables(variables)} is shown, as this key always is"
                remedy = "Write !public_env in the place of !env, to say that it is no secret."
                notes.append(Diagnostic("note", "env-shown", message, remedy, node.origin(*path)))
    if errors:
        raise InputError(*errors)
    return notes
