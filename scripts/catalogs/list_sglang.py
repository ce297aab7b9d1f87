"""Lists the flags and variables of the SGLang that this interpreter imports.

usage: list_sglang.py FOLDER      (scripts/catalogs/update runs this in the right environment)

Flags come from the real parser, because many choices are computed. Variables come from the syntax
trees, because most are read only on a GPU.
"""

import argparse
import ast
import importlib
import json
import re
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

VARIABLE = re.compile(r"SGLANG_[A-Z0-9_]*[A-Z0-9]")
VARIABLE_TYPES = {
    "EnvBool": "bool", "get_bool_env_var": "bool",
    "EnvInt": "int", "get_int_env_var": "int",
    "EnvFloat": "float", "get_float_env_var": "float",
}  # fmt: skip
FLAG_TYPES = {"int": "int", "float": "float", "loads": "json", "human_readable_int": "si-int"}


def flags_of(parser: argparse.ArgumentParser) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for action in parser._actions:
        names = [name[2:] for name in action.option_strings if name.startswith("--")]
        if isinstance(action, argparse.BooleanOptionalAction):
            found |= {name: {"values": "0"} for name in names}
        elif message := getattr(action, "error_message", None):
            advice = message.partition(";")[2].partition("instead")[0]
            found[names[0]] = {"replaced_by": re.findall(r"--[\w-]+", advice)}
        elif names != ["help"]:
            # Of --tensor-parallel-size and --tp-size, people and recipes use the second.
            name = min(
                (name for name in names if name.endswith("p-size")), key=len, default=names[0]
            )
            entry = {
                "values": "1" if action.nargs is None else str(action.nargs),
                "type": FLAG_TYPES.get(getattr(action.type, "__name__", "")),
                "choices": sorted(str(choice) for choice in action.choices or ()),
                "aliases": [alias for alias in names if alias != name],
            }
            found[name] = {key: value for key, value in entry.items() if value}
    return found


def variables_in(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that is declared or looked up, with its type where the code shows one."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=ast.Name(id=kind))):
                if kind.startswith("Env"):
                    yield name, VARIABLE_TYPES.get(kind, "text")
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                yield name, VARIABLE_TYPES.get(ast.unparse(function), "text")
            case ast.keyword(arg="deprecated_name", value=ast.Constant(value=str(name))):
                yield name, "text"
            case (
                ast.Subscript(slice=ast.Constant(value=str(name)))
                | ast.Compare(left=ast.Constant(value=str(name)))
                | ast.Assign(value=ast.Constant(value=str(name)))
            ):
                yield name, "text"


def variables_of(package: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in sorted(package.rglob("*.py")):
        source = path.read_text()
        if "SGLANG_" in source and "test" not in path.relative_to(package).parts:
            for name, kind in variables_in(ast.parse(source)):
                if VARIABLE.fullmatch(name) and found.get(name, "text") == "text":
                    found[name] = kind
    return found


def write(path: Path, sections: dict[str, dict[str, Any]]) -> None:
    """One name to a line, so that a new version reads as a diff."""
    parts = []
    for title, entries in sections.items():
        lines = [f"{json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries)]
        parts.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")
    print(f"Wrote {path}")


def main() -> None:
    folder, load = Path(sys.argv[1]), importlib.import_module
    load("sglang.srt.server_args").ServerArgs.add_cli_args(server := argparse.ArgumentParser())
    variables = variables_of(Path(load("sglang").__path__[0]))
    variables |= dict.fromkeys(getattr(load("sglang.srt.environ"), "REMOVED_ENVS", ()), "removed")
    sections = {"flags": flags_of(server), "variables": variables}
    write(folder / f"sglang-{version('sglang')}.json", sections)

    load("sglang_router.router_args").RouterArgs.add_cli_args(router := argparse.ArgumentParser())
    write(folder / f"router-{version('sglang-router')}.json", {"flags": flags_of(router)})


if __name__ == "__main__":
    main()
