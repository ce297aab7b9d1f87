"""Commands that say why a plan is as it is."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from rich.text import Text
from typer import Argument

from orchestrator import api
from orchestrator.cli import options
from orchestrator.cli.output import out, print_json, say, wrapped
from orchestrator.cli.tables import print_table

if TYPE_CHECKING:
    from orchestrator.compiler.explain import Explanation

_SIDE_HELP = "A topology, a run's folder, or what is up: running, or running:NAME."
_Side = Annotated[str, Argument(help=_SIDE_HELP, show_default=False)]


def explain(
    topology: _Side,
    inputs: options.InputOptions,
    name: Annotated[
        str | None,
        Argument(help="A flag, variable, limit or rule, such as decode.dispatch_tokens."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Show where a value came from and what it overrode, or the reason for a rule."""
    from orchestrator.api.planning import explanation
    from orchestrator.spec.plan import show_value

    found = explanation(topology, name, **inputs.where())
    if not isinstance(found, list):
        rule = found
        if json:
            return print_json({k: getattr(rule, k) for k in ("code", "level", "reason", "source")})
        return out.print(
            wrapped(f"{rule.code} ({rule.level})\n{rule.reason}\nSource: {rule.source}")
        )

    if json:
        return print_json({"settings": [_as_json(each) for each in found]})
    if name:
        return out.print(Text("\n\n").join(map(_story, found)))
    rows = [
        (each.owner, s.key, show_value(s.value), s.worked, Text(s.origin.place, style="dim"))
        for each in found
        if (s := each.setting).key.kind != "limit"
    ]
    return print_table(("role", "name", "value", "formula", "from"), rows)


def _story(found: "Explanation") -> Text:
    from orchestrator.spec.plan import show_value

    setting = found.setting
    lines = [f"  from      {setting.origin}"]
    lines += [f"  as limit  {setting.limit}"] if setting.limit else []
    if setting.formula:
        lines += [f"  formula   {setting.formula}", f"            = {setting.worked}"]
    lines += [f"  overrode  {old.written}, from {old.origin}" for old in setting.overrode]
    head = f"{found.owner}: {setting.key} = {show_value(setting.value)}"
    return Text.assemble((head, "bold"), "\n", wrapped("\n".join(lines)))


def _as_json(found: "Explanation") -> dict[str, Any]:
    setting = found.setting
    return {
        "role": found.owner,
        **setting.key._asdict(),
        **{key: getattr(setting, key) for key in ("value", "limit", "formula", "worked")},
        **asdict(setting.origin),
        "overrode": [{"value": old.written, **asdict(old.origin)} for old in setting.overrode],
    }


def diff(
    a: _Side,
    b: _Side,
    inputs: options.InputOptions,
    json: options.Json = False,
) -> None:
    """Show what differs between two topologies or runs, by role. Options apply to both."""
    differences = api.diff(a, b, **inputs.where())
    if json:
        print_json({"a": a, "b": b, "differences": differences})
    elif not differences:
        out.print("They are the same.")
        say("Hosts, addresses and ports were not compared.")
    else:
        absent = Text("not set", style="dim")
        rows = [
            (d.role, d.name, *(absent if v is None else v for v in (d.a, d.b))) for d in differences
        ]
        print_table(("role", "name", a, b), rows)
