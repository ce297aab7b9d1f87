"""Finds where `!env` has put a value, and refuses a secret where it could not be hidden."""

import functools
import operator
import re
from collections import defaultdict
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
from orchestrator.spec.yaml.node import Formula, YamlNode

_Path = Sequence[str | int]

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
    """List the values that the YAML tag `!env` read from the environment, and where each ends up.

    orch treats them as secrets, and masks them in those flags, variables and scripts of the plan.
    `settings` has the final settings and `histories` every assigned value, by role or service.
    """
    from_env = [*topology.from_env, *_credentials_in_container_args(cluster)]
    # The `!env` values at or below each origin. The bool says that a value is all that is there.
    by_origin: dict[Origin, list[tuple[bool, EnvValue]]] = defaultdict(list)
    layers = [layer.node for layer in (*topology.files, *topology.overrides)]
    for node in (*layers, cluster.node):
        for path, value, is_formula in _env_values(node):
            if place := _place_at(path):
                from_env.append(EnvSetting("", place, value))
            for length in range(1, len(path) + 1):
                is_whole = length == len(path) and not is_formula
                by_origin[node.origin(*path[:length])].append((is_whole, value))
    if by_origin:
        for owner, owners_settings in settings.items():
            from_env += _assigned_values(owner, histories[owner], owners_settings, by_origin)
            from_env += list(_derived_values(owner, owners_settings, from_env))
    return tuple(from_env)


def _credentials_in_container_args(cluster: ClusterFile) -> Iterator[EnvSetting]:
    """Yield the words of the cluster's `container_args` that contain a credential.

    They are found here because a plan joins these words, which hides where a credential ends.
    """
    marker = Marker()
    words = cluster.spec.container_args
    for word, marked in zip(words, marker.in_words(words), strict=True):
        if has_marks(marked):
            template = MARK_PATTERN.sub(r"${\g<variable>}", marked.replace("${", "$${"))
            yield EnvSetting("", places.CONTAINER_ARGS, EnvValue(word, template, marker.secrets))


def _env_values(node: YamlNode) -> Iterator[tuple[_Path, EnvValue, bool]]:
    """Yield (YAML path, value, is an expression) for each maskable value with an `!env` tag."""
    plain = node.plain()
    for path, text in node.texts():
        if not (isinstance(text, FromEnv) and can_hide(path)):
            continue
        is_formula = isinstance(functools.reduce(operator.getitem, path, plain), Formula)
        yield path, EnvValue.of(text), is_formula
        if is_formula:  # Its result contains the variables' values, and not the formula's text.
            for name, value in text.values.items():
                yield path, EnvValue(value, f"${{{name}}}", {name: value}), True


def _place_at(path: _Path) -> str:
    """Name the script or text, such as `setup`, that a path in a topology or cluster file is in.

    The name records where a secret must be masked. For a variable under a service's `worker_env` it
    is the variable's name, and for an ordinary flag, variable or config key it is "".
    """
    if len(path) > 3 and path[0] == "services" and path[2] == "worker_env":
        return str(path[3])
    keys = path[2:] if path[0] == "services" else path
    key = next((key for key in keys if can_hide([key])), "")
    return _PLACES.get(str(key), "")


def _assigned_values(
    owner: str,
    history: History,
    settings: Sequence[Setting],
    by_origin: Mapping[Origin, Sequence[tuple[bool, EnvValue]]],
) -> Iterator[EnvSetting]:
    """Yield a record of each secret that an `!env` tag put in a setting of a role or a service.

    `owner` names that role or service. `history` has every value assigned to its settings, and even
    overridden ones count. `by_origin` has the secrets at each position in the files, each with
    whether it is the whole value there.
    """
    winning_origins = {setting.key: setting.origin for setting in settings}
    for key, assignments in history.items():
        for assignment in assignments:
            is_in_force = assignment.origin == winning_origins.get(key)
            for is_whole, value in by_origin.get(assignment.origin, ()):
                yield EnvSetting(owner, places.place_of(key), value, is_whole and is_in_force)


def _derived_values(
    owner: str, settings: Sequence[Setting], from_env: Sequence[EnvSetting]
) -> Iterator[EnvSetting]:
    """Yield the settings whose expression reads a secret flag, since those are secret too."""
    secret_flags = {
        variable_for(secret.name[2:]): secret.value
        for secret in from_env
        if secret.owner == owner and secret.is_whole
    }
    for setting in settings:
        flags_read = map(variable_for, _FLAG_IN_A_FORMULA.findall(setting.formula))
        source = next((secret_flags[name] for name in flags_read if name in secret_flags), None)
        if not source:
            continue
        text = show_value(setting.value)
        if source.text and source.text in text and not source.text.isdecimal():
            pieces = (piece.replace("${", "$${") for piece in text.split(source.text))
            value = EnvValue(text, source.template.join(pieces), source.values)
        else:
            variable = variable_for(setting.key.name)
            value = EnvValue(text, f"${{{variable}}}", {variable: text})
        yield EnvSetting(owner, places.place_of(setting.key), value, is_whole=True)


def check_shown_keys(topology: LayeredTopology, cluster: ClusterFile) -> list[Diagnostic]:
    """Check the keys that orch cannot mask, such as `model` and `image`.

    Raise InputError if one has a credential. Return a note for each that has any other `!env`.
    """
    errors, notes = [], []
    for node in (topology.node, cluster.node):
        for path, text in node.texts():
            if can_hide(path) or path[0] == "model_config":
                continue
            variables = text.values if isinstance(text, FromEnv) else {}
            has_secret_name = any(is_secret_name(name, is_sure=True) for name in variables)
            if (has_secret_name and not text.startswith("/")) or is_secret("", text):
                message = "has a secret, and orch cannot keep this key out of results and commands"
                remedy = "Give the secret under env instead, as `NAME: !env NAME`."
                errors.append(
                    Diagnostic("error", "secret-shown", message, remedy, node.origin(*path))
                )
            elif variables:
                message = (
                    f"{describe_variables(variables)} will be visible in orch's output, because "
                    "this key cannot be hidden"
                )
                remedy = "If the value is not a secret, write !public_env instead of !env."
                notes.append(Diagnostic("note", "env-shown", message, remedy, node.origin(*path)))
    if errors:
        raise InputError(*errors)
    return notes
