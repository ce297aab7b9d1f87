"""The `env`, `flags` and `limits` maps, which may stand at several places in a topology."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator

from orchestrator.spec.schema.validation import BadValueError, Schema, describe
from orchestrator.spec.schema.values import Text, matching, one_of, parse_count, parsed_by
from orchestrator.spec.yaml.node import Bare, Formula


@dataclass(frozen=True)
class ConfigValue:
    """A value in an engine's config file. There null and false are values like any other."""

    value: Any


# As written: True is a bare flag, a tuple is several words, a dict is JSON, None removes.
WrittenValue = bool | int | str | tuple[str, ...] | dict[str, Any] | Formula | ConfigValue | None

CombineDtype = Literal["auto", "bf16", "fp8", "fp8_direct_cast", "fp4"]
DispatchDtype = Literal["auto", "bf16", "fp8", "fp4", "mxfp8"]

_BOOLEANS = {"true": True, "false": False}
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?([eE][+-]?\d\d?)?", re.ASCII)
_SILENT_AUTO = 'SGLang would silently run as "auto".'


def _json_value(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _json_value(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_json_value(child) for child in value]
    if isinstance(value, Formula):
        raise BadValueError(
            "has an !expr inside a map or list", "Make the whole value one !expr instead."
        )
    if isinstance(value, Bare) and value.lower() in _BOOLEANS:
        return _BOOLEANS[value.lower()]
    if isinstance(value, Bare) and _JSON_NUMBER.fullmatch(value):
        return json.loads(value)
    return None if value is None else str(value)


def _json_map(value: dict[str, object]) -> WrittenValue:
    if len(value) == 1 and None in value.values() and re.fullmatch(r"\w+", name := min(value)):
        raise BadValueError(
            f"{{{name}}} looks like a placeholder that was never expanded",
            f"Write the value itself. For JSON with a null, write the text '{{\"{name}\": null}}'.",
        )
    return dict(_json_value(value))


def _flag_value(value: object) -> WrittenValue:
    if isinstance(value, Bare) and value.lower() in _BOOLEANS:
        return _BOOLEANS[value.lower()] or None
    if isinstance(value, list):
        if not value:
            raise BadValueError("is an empty list", "Write true for a bare flag, or null for none.")
        if None in value:
            raise BadValueError("has an empty item", 'Remove it, or write "null" in quotes.')
        return tuple(str(x) if isinstance(x, str) else json.dumps(_json_value(x)) for x in value)
    return _env_value(value)


def _env_value(value: object) -> WrittenValue:
    if isinstance(value, dict):
        return _json_map(value)
    if isinstance(value, list):
        raise BadValueError(
            "is a list, but a variable holds one piece of text",
            'Write it as the program reads it, in quotes: "a,b".',
        )
    return value if value is None or isinstance(value, Formula) else str(value)


def _config_value(value: object) -> WrittenValue:
    return value if isinstance(value, Formula) else ConfigValue(_json_value(value))


def _model_config(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        remedy = "Give the path of the model's config.json, or its keys as a map."
        raise BadValueError(f"{describe(value)} does not fit here", remedy)
    return dict(_json_value(value))


def _command(value: object) -> tuple[str | Formula, ...]:
    words = value if isinstance(value, list) else [value]
    if not all(isinstance(word, str | Formula) for word in words) or (
        isinstance(value, str) and " " in value
    ):
        remedy = 'Write a list of its words, since no shell splits it: [numactl, -m, "0,1"].'
        raise BadValueError(f"{describe(value)} is not a command", remedy)
    return tuple(word if isinstance(word, Formula) else str(word) for word in words)


def _script(value: object) -> object:
    is_lines = isinstance(value, list) and all(isinstance(line, str) for line in value)
    return "\n".join(cast(list[str], value)) if is_lines else value


def _limit_value(value: object) -> WrittenValue:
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
    Annotated[Any, parsed_by(_env_value, _Scalar | dict[str, Any])],
]
Flags = dict[
    Annotated[
        str,
        matching(
            r"(--)?[A-Za-z][\w.-]*", "a flag name", "Write name: value, without the leading dashes."
        ),
    ],
    Annotated[Any, parsed_by(_flag_value, _Scalar | list[Any] | dict[str, Any])],
]
Limits = dict[str, Annotated[Any, parsed_by(_limit_value, int | str | None)]]
Config = dict[
    Annotated[
        str, matching(r"[A-Za-z_]\w*", "a key", "Write it as the engine does, and nest with maps.")
    ],
    Annotated[Any, parsed_by(_config_value, Any)],
]
ModelConfig = Annotated[Any, parsed_by(_model_config, str | dict[str, Any])]
Command = Annotated[Any, parsed_by(_command, str | list[str])]
Argv = Annotated[tuple[Text, ...], BeforeValidator(_command, str | list[str])]
Script = Annotated[str, BeforeValidator(_script, str | list[str])]


class LaunchSettings(Schema):
    env: Env = {}
    flags: Flags = {}


class WorkerSettings(LaunchSettings):
    limits: Limits = {}
    config: Config = {}
    combine_dtype: (
        Annotated[CombineDtype, one_of(CombineDtype, "a MoRI combine dtype", _SILENT_AUTO)] | None
    ) = None
    dispatch_dtype: (
        Annotated[DispatchDtype, one_of(DispatchDtype, "a MoRI dispatch dtype", _SILENT_AUTO)]
        | None
    ) = None


CONFIG_FLAG = "config"
