"""The settings of a process: `env`, `flags`, `limits` and `config`, and their value types."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from orchestrator.spec.schema.validation import BadValueError, Schema, describe
from orchestrator.spec.schema.values import Text, matching, one_of, parse_count, parsed_by
from orchestrator.spec.yaml.node import Bare, Formula


@dataclass(frozen=True)
class ConfigValue:
    """A value for an engine's config file.

    The wrapper keeps null and false as real values. For a flag, they would mean "leave it out".
    """

    value: Any


# This is a setting's value as the user wrote it. True is a flag with no value, a tuple is several
# words, a dict is passed as JSON, and None removes a setting that an earlier layer made.
WrittenValue = bool | int | str | tuple[str, ...] | dict[str, Any] | Formula | ConfigValue | None

CombineDtype = Literal["auto", "bf16", "fp8", "fp8_direct_cast", "fp4"]
DispatchDtype = Literal["auto", "bf16", "fp8", "fp4", "mxfp8"]

CONFIG_FLAG = "config"  # The flag with which an engine reads further flags from a file.

_BOOLEANS = {"true": True, "false": False}
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?([eE][+-]?\d\d?)?", re.ASCII)
_SILENT_AUTO = 'SGLang would silently run as "auto".'


def _to_json(value: object) -> Any:
    """Convert YAML data to JSON data, in which unquoted booleans and numbers get their types."""
    if isinstance(value, dict):
        return {key: _to_json(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_to_json(child) for child in value]
    if isinstance(value, Formula):
        raise BadValueError(
            "has an !expr inside a map or list", "Make the whole value one !expr instead."
        )
    if isinstance(value, Bare) and value.lower() in _BOOLEANS:
        return _BOOLEANS[value.lower()]
    if isinstance(value, Bare) and _JSON_NUMBER.fullmatch(value):
        return json.loads(value)
    return None if value is None else str(value)


def _to_json_map(value: dict[str, object]) -> WrittenValue:
    """Convert a YAML map to JSON data, but refuse `{name}`, which is a template's placeholder."""
    name = next(iter(value), "")
    if value == {name: None} and re.fullmatch(r"\w+", name):
        raise BadValueError(
            f"{{{name}}} looks like a placeholder that was never expanded",
            f"Write the value itself. For JSON with a null, write the text '{{\"{name}\": null}}'.",
        )
    return dict(_to_json(value))


def _parse_flag_value(value: object) -> WrittenValue:
    """Parse a flag's value. Unquoted true gives a flag with no value, and false removes it."""
    if isinstance(value, Bare) and value.lower() in _BOOLEANS:
        return _BOOLEANS[value.lower()] or None
    if isinstance(value, list):
        if not value:
            raise BadValueError(
                "is an empty list",
                "Write true for a flag with no value, or null to leave the flag out.",
            )
        if None in value:
            raise BadValueError("has an empty item", 'Remove it, or write "null" in quotes.')
        return tuple(
            str(item) if isinstance(item, str) else json.dumps(_to_json(item)) for item in value
        )
    return _parse_env_value(value)


def _parse_env_value(value: object) -> WrittenValue:
    if isinstance(value, dict):
        return _to_json_map(value)
    if isinstance(value, list):
        raise BadValueError(
            "is a list, but a variable holds one piece of text",
            'Write it as the program reads it, in quotes: "a,b".',
        )
    return value if value is None or isinstance(value, Formula) else str(value)


def _parse_config_value(value: object) -> WrittenValue:
    return value if isinstance(value, Formula) else ConfigValue(_to_json(value))


def _parse_model_config(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        remedy = "Give the path of the model's config.json, or its keys as a map."
        raise BadValueError(f"{describe(value)} is not a model's config", remedy)
    return dict(_to_json(value))


def _parse_command(value: object) -> tuple[str | Formula, ...]:
    """Parse a command, which is a list of words or a single word with no spaces."""
    words = value if isinstance(value, list) else [value]
    is_unsplit = isinstance(value, str) and " " in value
    if is_unsplit or not all(isinstance(word, str | Formula) for word in words):
        remedy = (
            "Write the command as a list of words, because no shell splits it: [numactl, -m, "
            '"0,1"].'
        )
        raise BadValueError(f"{describe(value)} is not a command", remedy)
    return tuple(word if isinstance(word, Formula) else str(word) for word in words)


def _parse_script(value: object) -> object:
    """Join a script that is written as a list of lines. Keep any other value."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    return value


def _parse_limit(value: object) -> WrittenValue:
    """Parse a limit such as max_running_requests. Text that is not a number is an expression."""
    if value is None or isinstance(value, Formula):
        return value
    if not isinstance(value, str):
        raise BadValueError(f"{describe(value)} is not a limit", "Give a number or an expression.")
    number = parse_count(value)
    return Formula(str(value)) if number is None else number


_Scalar = str | float | bool | None
Env = dict[
    Annotated[
        str,
        matching(
            r"[A-Za-z_]\w*", "a variable name", "Write NAME: value, with letters, digits and _."
        ),
    ],
    Annotated[Any, parsed_by(_parse_env_value, _Scalar | dict[str, Any])],
]
Flags = dict[
    Annotated[
        str,
        matching(
            r"(--)?[A-Za-z][\w.-]*", "a flag name", "Write name: value, without the leading dashes."
        ),
    ],
    Annotated[Any, parsed_by(_parse_flag_value, _Scalar | list[Any] | dict[str, Any])],
]
Limits = dict[str, Annotated[Any, parsed_by(_parse_limit, int | str | None)]]
Config = dict[
    Annotated[
        str, matching(r"[A-Za-z_]\w*", "a key", "Write it as the engine does, and nest with maps.")
    ],
    Annotated[Any, parsed_by(_parse_config_value, Any)],
]
ModelConfig = Annotated[Any, parsed_by(_parse_model_config, str | dict[str, Any])]
Command = Annotated[Any, parsed_by(_parse_command, str | list[str])]
Argv = Annotated[tuple[Text, ...], BeforeValidator(_parse_command, str | list[str])]
Script = Annotated[str, BeforeValidator(_parse_script, str | list[str])]


class LaunchSettings(Schema):
    """The environment variables and command-line flags of a process."""

    env: Env = {}
    """Environment variables for the process, by name. `null` removes a variable that an earlier
    file sets.
    """
    flags: Flags = {}
    """Command-line flags for the process, by name without the leading dashes. `true` passes a flag
    with no value, and `false` or `null` removes the flag.
    """


class WorkerSettings(LaunchSettings):
    """The settings of an engine's workers, at the top of a topology, in a group or in a case."""

    limits: Limits = {}
    """Sizes such as `max_running_requests`, each a number or an expression. A limit has the same
    name for every engine, and orch turns it into that engine's flag or variable.
    """
    config: Config = {}
    """The contents of the YAML config file that orch writes for a TensorRT-LLM worker."""
    combine_dtype: (
        Annotated[CombineDtype, one_of(CombineDtype, "a MoRI combine dtype", _SILENT_AUTO)] | None
    ) = None
    """The data type in which SGLang's MoRI all-to-all sends the experts' outputs back.
    Default: SGLang's own.
    """
    dispatch_dtype: (
        Annotated[DispatchDtype, one_of(DispatchDtype, "a MoRI dispatch dtype", _SILENT_AUTO)]
        | None
    ) = None
    """The data type in which SGLang's MoRI all-to-all sends tokens to the experts.
    Default: SGLang's own.
    """
