"""Generates the reference pages for commands, keys and rules. Run it as scripts/generate-docs.

The text of each row comes from the code: a command's --help, the docstring under a field of the
schema, or a rule's docstring. Only the headings and the introductions are written here.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from orchestrator.adapters.engines import ENGINES, engine_for
from orchestrator.adapters.frontends import FRONTENDS
from orchestrator.cli.main import build_app
from orchestrator.compiler.rules import GENERAL_RULES
from orchestrator.spec.plan.rules import Rule
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.settings import LaunchSettings, WorkerSettings
from orchestrator.spec.schema.topology import SuiteKeys, Topology

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- scripts/generate-docs writes this page from the code. Do not edit it. -->"

JsonSchema = dict[str, Any]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def link(title: str, text: str = "") -> str:
    """Return a link to the heading with this title on the same page."""
    anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
    return f"[{text or title}](#{anchor})"


# The commands.

COMMANDS_INTRODUCTION = """\
This page lists every command and option, with the same text as `orch COMMAND --help`.
`orch --version` prints the version. [Scripting](scripting.md) lists the exit codes and the keys
that `--json` prints."""
WORKLOAD_INTRODUCTION = """\
A workload option sets the key of the same name in the topology's
[`sweep`](topology-keys.md#sweep), for one command."""
MIN_COMMANDS_TO_SHARE = 5  # An option of this many commands is described once, at the end.


def commands_page() -> Iterator[str]:
    commands = dict(leaf_commands("orch", typer.main.get_command(build_app())))
    uses = Counter(row for command in commands.values() for row in parameter_rows(command))
    options = (row for row in uses if row[0].startswith("`-"))
    shared = [row for row in options if uses[row] >= MIN_COMMANDS_TO_SHARE]
    yield "# Commands"
    yield COMMANDS_INTRODUCTION
    summaries = ((link(name), help_paragraphs(command)[0]) for name, command in commands.items())
    yield table(("Command", "What it does"), summaries)
    for name, command in commands.items():
        yield from command_section(name, command, shared)
    yield "## Shared options"
    yield table(("Option", "Meaning"), sorted(shared))
    yield "## Workload options"
    yield WORKLOAD_INTRODUCTION
    yield table(("Option", "Meaning"), parameter_rows(commands["orch sweep"], workload=True))


def command_section(name: str, command: Any, shared: list[tuple[str, str]]) -> Iterator[str]:
    rows = parameter_rows(command)
    yield f"## {name}"
    yield from help_paragraphs(command)
    own_rows = [row for row in rows if row not in shared]
    if own_rows:
        yield table(("Argument or option", "Meaning"), own_rows)
    shared_names = ", ".join(row[0] for row in rows if row in shared)
    if shared_names:
        yield f"`{name}` accepts these [shared options](#shared-options): {shared_names}."
    if parameter_rows(command, workload=True):
        yield f"`{name}` also accepts the [workload options](#workload-options)."


def leaf_commands(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    """Yield each command that has no subcommands, with its full name."""
    subcommands = getattr(command, "commands", {})
    if not subcommands:
        yield name, command
    for subname, subcommand in subcommands.items():
        yield from leaf_commands(f"{name} {subname}", subcommand)


def help_paragraphs(command: Any) -> list[str]:
    return [as_markdown(paragraph) for paragraph in command.help.split("\n\n")]


def as_markdown(help_text: str) -> str:
    """Join the lines of a help text, and escape what Markdown would take for a formula or a tag."""
    parts = " ".join(help_text.split()).split("`")
    parts[::2] = [re.sub(r"[$<*~]", r"\\\g<0>", outside_code) for outside_code in parts[::2]]
    return "`".join(parts)


def parameter_rows(command: Any, workload: bool = False) -> list[tuple[str, str]]:
    """Return the rows for a command's workload options, or else for its other parameters."""
    arguments_first = sorted(command.params, key=lambda parameter: parameter.param_type_name)
    return [
        (parameter_name(parameter), parameter_help(parameter))
        for parameter in arguments_first
        if not parameter.hidden and (parameter.rich_help_panel == "Workload") == workload
    ]


def parameter_name(parameter: Any) -> str:
    value = parameter.metavar or parameter.name.rstrip("_").upper()
    if parameter.param_type_name == "argument":
        if parameter.nargs != 1:
            value = value.removesuffix("...") + "..."
        return f"`{value}`" if parameter.required else f"`[{value}]`"
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return f"`{names}`" if parameter.is_flag else f"`{names} {value}`"


def parameter_help(parameter: Any) -> str:
    help_text = as_markdown(parameter.help or "")
    if parameter.envvar:
        return f"{help_text} Default: `${parameter.envvar}`."
    if parameter.required and parameter.param_type_name == "option":
        return f"{help_text} Required."
    if parameter.default and parameter.show_default:
        return f"{help_text} Default: `{parameter.default}`."
    return help_text


# The keys of topologies and clusters.

TOPOLOGY_INTRODUCTION = """\
This page lists every key of a topology file, which says what to serve and how to measure it.
[Write a topology](../guides/write-a-topology.md) is the place to start, and
[the topology language](topology-language.md) explains how files are merged and how expressions
work. `orch schema topology` prints the same descriptions as a JSON Schema for your editor.

To change a key for one command, give its dotted path to `--set`, as in `--set decode.workers=2`.
Most keys of `sweep` also have [an option of their own](commands.md#workload-options)."""
CLUSTER_INTRODUCTION = """\
This page lists every key of a cluster file, which says where to run.
[Set up a cluster](../guides/set-up-a-cluster.md) is the place to start. `orch schema cluster`
prints the same descriptions as a JSON Schema for your editor.

`orch` uses the first cluster file that it finds among `--cluster FILE`, `$ORCH_CLUSTER`,
`./cluster.yaml` and `~/.config/orch/cluster.yaml`. With `--cluster none`, it uses no file."""

# This is the heading of each model's section, in the order of the page.
TITLES = {
    "GroupSpec": "`prefill`, `decode` and `server`",
    "FrontendSpec": "`frontend`",
    "RouterSpec": "`router`",
    "ServiceSpec": "`services`",
    "Case": "`cases`",
    "Condition": "`when` in a case",
    "Labels": "`labels`",
    "Sweep": "`sweep`",
    "Slo": "`sweep.slo` and `sweep.find`",
    "Goodput": "`sweep.goodput`",
    "Canary": "`sweep.canary`",
    "Question": "`sweep.canary.questions`",
    "Expected": "`sweep.expected`",
    "SizedFor": "`sized_for`",
    "Eval": "`eval`",
    "Ports": "`ports`",
    "Ssh": "`ssh`",
}
TYPE_NAMES = {
    "string": "text",
    "integer": "integer",
    "number": "number",
    "boolean": "boolean",
    "object": "map",
    "array": "list",
}


def topology_page() -> Iterator[str]:
    yield "# Topology keys"
    yield TOPOLOGY_INTRODUCTION
    schema = Topology.model_json_schema()
    yield from keys_section("Top level", schema)
    yield from keys_section("Worker settings", WorkerSettings.model_json_schema(), in_full=True)
    yield from keys_section("Suites", SuiteKeys.model_json_schema())
    yield from nested_sections(schema)


def cluster_page() -> Iterator[str]:
    yield "# Cluster keys"
    yield CLUSTER_INTRODUCTION
    schema = Cluster.model_json_schema()
    yield from keys_section("Top level", schema, in_full=True)
    yield from nested_sections(schema)


def nested_sections(schema: JsonSchema) -> Iterator[str]:
    for model in sorted(schema["$defs"], key=list(TITLES).index):
        yield from keys_section(TITLES[model], schema["$defs"][model])


def keys_section(title: str, model: JsonSchema, in_full: bool = False) -> Iterator[str]:
    """Yield a model's heading and table. Unless `in_full`, only link to the worker settings."""
    keys = model["properties"]
    yield f"## {title}"
    yield from (" ".join(paragraph.split()) for paragraph in model["description"].split("\n\n"))
    for base in (WorkerSettings, LaunchSettings):
        if not in_full and base.model_fields.keys() <= keys.keys():
            names = ", ".join(f"`{name}`" for name in base.model_fields)
            yield f"This section also accepts {names}. See [worker settings](#worker-settings)."
            keys = {name: key for name, key in keys.items() if name not in base.model_fields}
            break
    required = model.get("required", ())
    rows = (key_row(name, key, name in required) for name, key in keys.items())
    yield table(("Key", "Meaning", "Type", "Default"), rows)


def key_row(name: str, key: JsonSchema, is_required: bool) -> tuple[str, ...]:
    meaning, _, stated_default = key["description"].partition(" Default: ")
    default = "required" if is_required else stated_default.removesuffix(".") or default_of(key)
    return f"`{name}`", meaning, type_of(key), default


def default_of(key: JsonSchema) -> str:
    default = key.get("default")
    if default in (None, "", []) or isinstance(default, dict):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def type_of(key: JsonSchema) -> str:
    """Name a key's type in words, such as "text or list"."""
    if "$ref" in key:
        return link(TITLES[key["$ref"].rpartition("/")[2]], "section")
    if "enum" in key:
        return ", ".join(f"`{choice}`" for choice in key["enum"])
    if "anyOf" in key:
        names = [type_of(choice) for choice in key["anyOf"] if choice.get("type") != "null"]
        # The schema lets a count be text such as 8k, and lets text look like a number.
        if names == ["text", "number"] or names[:2] == ["integer", "text"]:
            del names[1]
        return " or ".join(names)
    element = key.get("items") or key.get("additionalProperties")
    if "$ref" in str(element) and isinstance(element, dict):
        return f"{TYPE_NAMES[key['type']]} of {type_of(element).replace('section', 'sections', 1)}"
    return TYPE_NAMES[key["type"]]


# The rules.

RULES_INTRODUCTION = """\
A rule finds one kind of mistake in a topology before any model is loaded. `orch plan`, `up` and
`run` apply all the rules and report the findings together, each with its rule's code. A rule checks
the value that the engine will really use, including one from the engine's `--config` file.

| Level | Meaning | Effect |
| --- | --- | --- |
| error | The launch is sure to fail with this version of the engine | The command exits 2 |
| warning | Others have reported a problem, or it depends on the image | `--strict` exits 2 |
| note | The finding is harmless, or `orch` could not check something | None |

`orch explain TOPOLOGY CODE` prints a rule's reason and its public source. To skip a rule, list its
code in the topology, as in `waive: [context-mismatch]`.

The rules about the model's size need [the model's config](memory-model.md), and under `--sim` their
errors are only warnings. If a size such as `parallel` is itself invalid, only the rules on spelling
run until you fix that size."""
PROGRAM_NAMES = {
    "sglang": "SGLang",
    "vllm": "vLLM",
    "atom": "ATOM",
    "trtllm": "TensorRT-LLM",
    "dynamo": "Dynamo",
}


def rules_page() -> Iterator[str]:
    yield "# Rules"
    yield RULES_INTRODUCTION
    # The mock engine has no rules of its own, so its rules are those that all engines share.
    common = GENERAL_RULES + engine_for("mocker", None).rules()
    yield from rules_section("All engines", common)
    by_program = {name: engine.own_rules for name, engine in ENGINES.items()}
    by_program |= {name: frontend.own_rules for name, frontend in FRONTENDS.items()}
    for name, own_rules in by_program.items():
        # An engine may extend a common rule with more checks and the same reason.
        rules = [rule for rule in own_rules if not is_among(rule, common)]
        if rules:
            yield from rules_section(PROGRAM_NAMES.get(name, name), rules)


def is_among(rule: Rule, others: list[Rule]) -> bool:
    return any((rule.code, rule.reason) == (other.code, other.reason) for other in others)


def rules_section(title: str, rules: list[Rule]) -> Iterator[str]:
    yield f"## {title}"
    rows = sorted((f"`{rule.code}`", rule.level, rule.reason) for rule in rules)
    yield table(("Code", "Level", "What is wrong"), rows)


def pages() -> dict[Path, str]:
    """Return the text that each generated page should have."""
    blocks = {
        "commands": commands_page(),
        "topology-keys": topology_page(),
        "cluster-keys": cluster_page(),
        "rules": rules_page(),
    }
    return {
        FOLDER / f"{name}.md": "\n\n".join([NOTICE, *page]) + "\n" for name, page in blocks.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
