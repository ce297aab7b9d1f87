"""Validates YAML against a pydantic model, and reports errors by file, line and key."""

import ast
import inspect
import itertools
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, GetJsonSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema, ErrorDetails

from orchestrator.spec.diagnostics import Diagnostic, InputError, suggest
from orchestrator.spec.secrets.environment import FromEnv, describe_variables
from orchestrator.spec.secrets.marks import mask_credentials
from orchestrator.spec.yaml.node import Formula, YamlNode

MAX_REPORTED = 50


class Schema(BaseModel):
    """The base of the models of users' files. A model is immutable and refuses unknown keys."""

    # These keys are valid here, but are removed before validation. They are suggested for a typo.
    read_elsewhere: ClassVar[tuple[str, ...]] = ()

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
        """Drop each known key whose value is null, so that the key takes its default."""
        if not isinstance(data, dict):
            return data
        return {
            key: value
            for key, value in data.items()
            if value is not None or key not in cls.model_fields
        }

    @classmethod
    def __get_pydantic_json_schema__(
        cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        """Describe each key in the JSON Schema with the docstring under its field.

        Pydantic's `use_attribute_docstrings` would parse the source whenever orch starts.
        """
        json_schema = handler(core_schema)
        properties = handler.resolve_ref_schema(json_schema)["properties"]
        for model in reversed(cls.__mro__):
            # `create_model` makes classes that have no source, and no docstring.
            if issubclass(model, Schema) and model.__doc__:
                for name, docstring in _field_docstrings(model):
                    properties[cls.model_fields[name].alias or name]["description"] = docstring
        return json_schema


def _field_docstrings(model: type[Schema]) -> Iterator[tuple[str, str]]:
    """Yield the name and the docstring of each field that the model itself defines with one."""
    (definition,) = ast.parse(inspect.getsource(model)).body
    for statements in itertools.pairwise(ast.iter_child_nodes(definition)):
        match statements:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                yield name, " ".join(docstring.split())


class BadValueError(ValueError):
    """A field validator's error, which also tells the user how to correct the value."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


SchemaT = TypeVar("SchemaT", bound=Schema)


class Fault(NamedTuple):
    """A validation error, with the keys and list indexes that lead to the invalid value."""

    path: tuple[str | int, ...]
    diagnostic: Diagnostic


def validate(schema: type[SchemaT], node: YamlNode) -> SchemaT:
    """Return the node as an instance of `schema`, or raise InputError with its mistakes."""
    try:
        return schema.model_validate(node.plain())
    except ValidationError:
        raise InputError(*(fault.diagnostic for fault in find_faults(schema, node))) from None


def find_faults(schema: type[Schema], node: YamlNode) -> list[Fault]:
    """Return the errors that validating the node against `schema` gives, up to MAX_REPORTED."""
    try:
        schema.model_validate(node.plain())
    except ValidationError as failure:
        return [_diagnose(schema, node, error) for error in failure.errors()[:MAX_REPORTED]]
    return []


def describe(value: object) -> str:
    """Return a short phrase for a value in an error message, with any secret in it hidden."""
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
    """Turn one of pydantic's errors into a message for the user, with a place and a remedy."""
    path = [step for step in error["loc"] if step != "[key]"]
    code = "bad-value"
    message = f"{describe(error['input'])} is not valid here"
    cause = error.get("ctx", {}).get("error")
    if error["type"] == "extra_forbidden":
        code = "unknown-key"
        message = "is not a known key"
        remedy = _unknown_key_remedy(schema, path)
    elif error["type"] == "missing":
        code = "missing-key"
        message = "is missing"
        remedy = f'Add "{path[-1]}".'
    elif isinstance(cause, BadValueError):
        message = str(cause)
        remedy = cause.remedy
    elif expected := _EXPECTED.get(error["type"]):
        remedy = f"Give {expected}."
    else:
        remedy = error["msg"].replace("Input", "The value") + "."
    return Fault(tuple(path), Diagnostic("error", code, message, remedy, node.origin(*path)))


def _unknown_key_remedy(schema: type[Schema], path: list[str | int]) -> str:
    """Return advice for the unknown key that `path` ends in: its right section or spelling."""
    key = str(path[-1])
    if "\N{NO-BREAK SPACE}" in key:
        return (
            "The key has a no-break space, as text copied from a web page may. "
            "Retype the line's spaces."
        )
    for step in path[:-1]:
        if isinstance(step, str) and step in schema.model_fields:
            schema = next(_schemas_in(schema.model_fields[step].annotation), schema)
    for name, field in schema.model_fields.items():
        if any(key in inner.model_fields for inner in _schemas_in(field.annotation)):
            return f'"{key}" belongs in a section, such as "{name}". Check the indentation.'
    keys = [field.alias or name for name, field in schema.model_fields.items()]
    return suggest(key, [*keys, *schema.read_elsewhere])


def _schemas_in(annotation: Any) -> Iterator[type[Schema]]:
    """Yield the models that a type annotation mentions, as `list[Case] | None` mentions Case."""
    if typing.get_origin(annotation) in (list, dict, types.UnionType, typing.Union, Annotated):
        for argument in typing.get_args(annotation):
            yield from _schemas_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, Schema):
        yield annotation
