"""Lists the flags and variables of an engine and its router, into catalogs.

usage: listing.py sglang|vllm|dynamo ENGINES FRONTENDS      for what this interpreter imports
       listing.py atom ENGINES FRONTENDS CHECKOUT VERSION    from the source, as it needs an AMD GPU

ENGINES and FRONTENDS are the folders for the two catalogs.

Flags come from the real parser, because many choices are computed. Variables come from the syntax
trees, because most are read only on a GPU.
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import json
import re
import runpy
import sys
import types
import typing
from collections.abc import Callable, Iterator
from importlib import import_module as load
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

VARIABLE_TYPES = {
    "EnvBool": "bool", "get_bool_env_var": "bool",
    "EnvInt": "int", "get_int_env_var": "int",
    "EnvFloat": "float", "get_float_env_var": "float",
}  # fmt: skip
FLAG_TYPES = {
    "int": "int", "float": "float", "loads": "json", "parse_dataclass": "json",
    "human_readable_int": "size", "human_readable_int_or_auto": "size",
}  # fmt: skip
VLLM_CONFIGS = {
    "compilation-config": "CompilationConfig",
    "kv-transfer-config": "KVTransferConfig",
    "speculative-config": "SpeculativeConfig",
}


def type_of(action: argparse.Action) -> str | None:
    """Name a flag's type, looking through the wrapper with which vLLM also accepts None."""
    kinds = [action.type]
    for kind in kinds:
        cells = getattr(kind, "__closure__", None) or ()
        kinds += [cell.cell_contents for cell in cells if callable(cell.cell_contents)]
    names = [getattr(kind, "__name__", "") for kind in kinds]
    if names[0] == "human_readable_int" and "vllm" not in action.type.__module__:
        return "si-int"
    return next((FLAG_TYPES[name] for name in names if name in FLAG_TYPES), None)


def fields_of(config: Any) -> dict[str, list[str]]:
    return {f.name: sorted(choices_of(f.type) or ()) for f in dataclasses.fields(config) if f.init}


def choices_of(kind: Any) -> set[str] | None:
    """Return the values that a flag accepts, or None if its type accepts others too."""
    if kind is type(None):
        return set()
    if isinstance(kind, enum.EnumType):
        return set(kind.__members__)
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return set(map(str, parts))
    if origin not in (typing.Union, types.UnionType):
        return None
    found = [choices_of(part) for part in parts]
    return None if None in found else set().union(*filter(None, found))


def flags_of(parser: argparse.ArgumentParser) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for action in parser._actions:
        # Only this table has the spellings that vLLM hides from its help.
        spellings = (name for name, own in parser._option_string_actions.items() if own is action)
        names = [name[2:] for name in spellings if name.startswith("--")]
        if isinstance(action, argparse.BooleanOptionalAction):
            found |= {name: {"values": "0"} for name in names}
        elif message := getattr(action, "error_message", None):
            advice = message.partition(";")[2].partition("instead")[0]
            found[names[0]] = {"replaced_by": re.findall(r"--[\w-]+", advice)}
        elif names not in ([], ["help"]):
            # Of --tensor-parallel-size and --tp-size, people and recipes use the second.
            name = min(
                (name for name in names if name.endswith("p-size")), key=len, default=names[0]
            )
            entry = {
                "values": "1" if action.nargs is None else str(action.nargs),
                "type": type_of(action),
                "choices": sorted(str(choice) for choice in action.choices or ()),
                "aliases": [alias for alias in names if alias != name],
            }
            found[name] = {key: value for key, value in entry.items() if value}
    return found


def variables_in(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Find the environment variables that source code declares or reads, with any type shown."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=ast.Name(id=kind))):
                if kind.startswith("Env"):
                    yield name, VARIABLE_TYPES.get(kind, "text")
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                yield name, VARIABLE_TYPES.get(ast.unparse(function), "text")
            case ast.Dict(keys=keys, values=readers):  # vLLM's and ATOM's tables of lambdas
                for key, reader in zip(keys, readers, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(reader, ast.Lambda):
                        number = re.match(r"(bool\()?(int|float)\(os\.", ast.unparse(reader.body))
                        yield str(key.value), number[2] if number else "text"
            case ast.keyword(arg="deprecated_name", value=ast.Constant(value=str(name))):
                yield name, "text"
            case (
                ast.Subscript(slice=ast.Constant(value=str(name)))
                | ast.Compare(left=ast.Constant(value=str(name)))
                | ast.Assign(value=ast.Constant(value=str(name)))
            ):
                yield name, "text"


def variables_of(package: Path, prefix: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in sorted(package.rglob("*.py")):
        source = path.read_text()
        if prefix in source and "test" not in path.relative_to(package).parts:
            for name, kind in variables_in(ast.parse(source)):
                if (
                    re.fullmatch(f"{prefix}[A-Z0-9_]*[A-Z0-9]", name)
                    and found.get(name, "text") == "text"
                ):
                    found[name] = kind
    return found


def write(path: Path, sections: dict[str, dict[str, Any]]) -> None:
    """Write a catalog with one name on each line, so that a new version reads well as a diff."""
    parts = []
    for title, entries in sections.items():
        lines = [f"{json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries)]
        parts.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")
    print(f"Wrote {path}")


def router(package: str, folder: Path) -> None:
    load(f"{package}.router_args").RouterArgs.add_cli_args(parser := argparse.ArgumentParser())
    name = package.replace("_", "-")
    write(folder / f"{name}-{version(name)}.json", {"flags": flags_of(parser)})


def sglang(folder: Path, frontends: Path) -> None:
    load("sglang.srt.server_args").ServerArgs.add_cli_args(server := argparse.ArgumentParser())
    variables = variables_of(Path(load("sglang").__path__[0]), "SGLANG_")
    variables |= dict.fromkeys(getattr(load("sglang.srt.environ"), "REMOVED_ENVS", ()), "removed")
    sections = {"flags": flags_of(server), "variables": variables}
    write(folder / f"sglang-{version('sglang')}.json", sections)
    router("sglang_router", frontends)


def vllm(folder: Path, frontends: Path) -> None:
    platforms = load("vllm.platforms")
    if not platforms.current_platform.device_type:  # the parser needs one for a default
        platforms.current_platform.device_type = "cpu"
    parser = load("vllm.utils.argparse_utils").FlexibleArgumentParser()
    serve = (
        load("vllm.entrypoints.cli.serve").ServeSubcommand().subparser_init(parser.add_subparsers())
    )
    variables = variables_of(Path(load("vllm").__path__[0]), "VLLM_")
    flags = flags_of(serve)
    for flag, config in VLLM_CONFIGS.items():
        flags[flag]["fields"] = fields_of(getattr(load("vllm.config"), config))
    sections = {"flags": flags, "variables": variables}
    write(folder / f"vllm-{version('vllm').partition('+')[0]}.json", sections)
    router("vllm_router", frontends)


def atom(folder: Path, frontends: Path, checkout: str, release: str) -> None:
    package, parser = Path(checkout, "atom"), argparse.ArgumentParser()
    known = {"int": int, "float": float, "json.loads": json.loads}
    known |= {"argparse.BooleanOptionalAction": argparse.BooleanOptionalAction}
    for file in ("model_engine/arg_utils.py", "entrypoints/openai/api_server.py"):
        for node in ast.walk(ast.parse((package / file).read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".add_argument"):
                options: dict[str, Any] = {}
                for keyword in node.keywords:
                    with contextlib.suppress(ValueError):  # what is computed stays unchecked
                        value = known.get(ast.unparse(keyword.value))
                        options[str(keyword.arg)] = value or ast.literal_eval(keyword.value)
                parser.add_argument(*map(ast.literal_eval, node.args), **options)
    flags = flags_of(parser)
    flags["kv-transfer-config"]["type"] = "json"  # it is decoded later
    for name, entry in flags.items():  # older images take only the declared spelling
        entry |= {"aliases": [name.replace("_", "-")]} if "_" in name else {}
    sections = {"flags": flags, "variables": variables_of(package, "ATOM_")}
    write(folder / f"atom-{release}.json", sections)
    write(
        frontends / f"atomesh-{release}.json",
        {"flags": clap_flags(package / "mesh/src/cliargs.rs")},
    )


def clap_flags(source: Path) -> dict[str, Any]:
    fields = source.read_text().partition("pub struct CliArgs {")[2].partition("\n}")[0]
    found = {}
    for options, name, kind in re.findall(
        r"#\[arg\((.*?)\)\]\s*pub (\w+): (.+?),\n", fields, re.DOTALL
    ):
        choices = re.search(r"value_parser = (\[.*?\])", options, re.DOTALL)
        number = re.fullmatch(r"(Option<)?([uif])(\d+|size)>?", kind)
        entry = {
            "values": "0" if kind == "bool" else "*" if "num_args" in options else "1",
            "type": number and ("float" if number[2] == "f" else "int"),
            "choices": choices and sorted(ast.literal_eval(choices[1])),
        }
        found[name.replace("_", "-")] = {key: value for key, value in entry.items() if value}
    return found


def parser_of(module: str) -> argparse.ArgumentParser:
    """Run a program until it would print its help, and return its argument parser."""
    with (
        mock.patch("sys.argv", [module, "--help"]),
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module(module, run_name="__main__")
    parser: argparse.ArgumentParser = shown.call_args.args[0]
    return parser


def dynamo(mockers: Path, frontends: Path) -> None:
    """Catalog Dynamo's flags. A worker's parser needs its engine, so it gives only flag names."""
    release = version("ai-dynamo")
    write(frontends / f"dynamo-{release}.json", {"flags": flags_of(parser_of("dynamo.frontend"))})
    write(mockers / f"mocker-{release}.json", {"flags": flags_of(parser_of("dynamo.mocker"))})
    package = Path(load("dynamo.frontend").__path__[0]).parent
    patterns = ("sglang/*args.py", "vllm/*args.py", "common/configuration/groups/runtime_args.py")
    source = "".join(path.read_text() for each in patterns for path in package.glob(each))
    declared = (
        r'(negatable\w+\(\s*\w+,\s*)?(?:flag_name=|add_argument\(\s*|"flags": \[)"--([\w-]+)"'
    )
    found = re.findall(declared, source)
    names = [name for _, name in found] + [f"no-{name}" for negatable, name in found if negatable]
    names += re.findall(r'obsolete_flag="--([\w-]+)"', source)
    write(frontends / f"dynamo-worker-{release}.json", {"flags": {name: {} for name in names}})


if __name__ == "__main__":
    listers: list[Callable[..., None]] = [sglang, vllm, atom, dynamo]
    lister = next(each for each in listers if each.__name__ == sys.argv[1])
    lister(Path(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:])
