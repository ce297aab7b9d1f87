"""JSON Schemas of the two kinds of file, for editors."""

from typing import Any

from orchestrator.adapters.engines import ENGINES
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.topology import SuiteKeys, Topology


def editor_schema(kind: str) -> dict[str, Any]:
    schema = (Cluster if kind == "cluster" else Topology).model_json_schema()
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema"
    if kind == "topology":
        _add_engine_names(schema)
        schema["properties"] |= SuiteKeys.model_json_schema()["properties"]
    return schema


def _add_engine_names(schema: dict[str, Any]) -> None:
    """For completion only: which names are right depends on the version, and `plan` knows."""
    names: dict[str, dict[str, Any]] = {"flags": {}, "env": {}, "limits": {}}
    for engine in (kind(None) for kind in ENGINES.values()):
        for name, spec in engine.catalog.flags.items():
            choices = sorted({*names["flags"].get(name, {}).get("examples", ()), *spec.choices})
            names["flags"][name] = {"examples": choices} if choices else {}
        names["env"] |= {name: {} for name in engine.catalog.variables}
        names["limits"] |= {name: {} for name in engine.limits}
    for section, properties in names.items():
        schema["$defs"][section] = {"properties": properties}
        for block in (schema, schema["$defs"]["GroupSpec"], schema["$defs"]["Case"]):
            block["properties"][section]["$ref"] = f"#/$defs/{section}"
