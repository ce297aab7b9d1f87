"""The base of every schema, and validation that reports by file, line and key."""

import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from orchestrator.spec.diagnostics import Diagnostic, InputError, suggest
from orchestrator.spec.secrets.environment import FromEnv, describe_variables
from orchestrator.spec.secrets.marks import mask_credentials
from orchestrator.spec.yaml.node import Formula, YamlNode

MAX_REPORTED = 50


class Schema(BaseModel):
    read_elsewhere: ClassVar[tuple[str, ...]] = ()  # keys that are taken out before it is checked

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}


class BadValueError(ValueError):
    """Raised by a validator that knows the remedy."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


SchemaT = TypeVar("SchemaT", bound=Schema)


class Fault(NamedTuple):
    path: tuple[str | int, ...]
    diagnostic: Diagnostic


def validate(schema: type[SchemaT], node: YamlNode) -> SchemaT:
    try:
        return schema.model_validate(node.plain())
    except ValidationError:
        raise InputError(*(fault.diagnostic for fault in find_faults(schema, node))) from None


def find_faults(schema: type[Schema], node: YamlNode) -> list[Fault]:
    try:
        schema.model_validate(node.plain())
    except ValidationError as failure:
        return [_diagnose(schema, node, error) for error in failure.errors()[:MAX_REPORTED]]
    return []


def describe(value: object) -> str:
    """A value as an error message names it."""
    if isinstance(value, FromEnv):
        return f"the value of {describe_variables(value.values)}"
    if isinstance(value, str):
        value = mask_credentials("", value)
        return f'"{value}"' if len(value) <= 60 else f'"{value[:57]}..."'
    kinds = {dict: "a map", list: "a list", Formula: "an !expr", type(None): "null"}
    return kinds.get(type(value), str(value))


_EXPECTED = {
    "model_type": "a map of keys and values",
    "dict_type": "a map of names and values",
    "list_type": "a list",
    "string_type": "text",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "float_type": "a number",
    "float_parsing": "a number, with a point for decimals",
}


def _diagnose(schema: type[Schema], node: YamlNode, error: ErrorDetails) -> Fault:
    path = [step for step in error["loc"] if step != "[key]"]
    code, given = "bad-value", describe(error["input"])
    cause = error.get("ctx", {}).get("error")
    if error["type"] == "extra_forbidden":
        code, message = "unknown-key", "is not a known key"
        remedy = _unknown_key_remedy(schema, path)
    elif error["type"] == "missing":
        code, message, remedy = "missing-key", "is missing", f'Add "{path[-1]}".'
    elif isinstance(cause, BadValueError):
        message, remedy = str(cause), cause.remedy
    elif expected := _EXPECTED.get(error["type"]):
        message, remedy = f"{given} does not fit here", f"Give {expected}."
    else:
        message, remedy = f"{given} does not fit here", error["msg"].replace("Input", "It") + "."
    return Fault(tuple(path), Diagnostic("error", code, message, remedy, node.origin(*path)))


def _unknown_key_remedy(schema: type[Schema], path: list[str | int]) -> str:
    key = str(path[-1])
    if "\N{NO-BREAK SPACE}" in key:
        return "It has a no-break space, as web pages have. Retype the line's spaces."
    for step in path[:-1]:
        if isinstance(step, str) and step in schema.model_fields:
            schema = next(_schemas_in(schema.model_fields[step].annotation), schema)
    for name, field in schema.model_fields.items():
        if any(key in inner.model_fields for inner in _schemas_in(field.annotation)):
            return f'"{key}" belongs in a section, such as "{name}". Check the indentation.'
    keys = [field.alias or name for name, field in schema.model_fields.items()]
    return suggest(key, [*keys, *schema.read_elsewhere])


def _schemas_in(annotation: Any) -> Iterator[type[Schema]]:
    if typing.get_origin(annotation) in (list, dict, types.UnionType, typing.Union, Annotated):
        for argument in typing.get_args(annotation):
            yield from _schemas_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, Schema):
        yield annotation
