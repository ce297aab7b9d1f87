"""Commands that capture and read profiler traces."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from orchestrator import api
from orchestrator.cli import options
from orchestrator.cli.output import out, print_json, say, wrapped
from orchestrator.cli.tables import print_table
from orchestrator.cli.terminal import Terminal

if TYPE_CHECKING:
    from orchestrator.results.kernels import Trace

_LONGEST_NAME, _SHORTEST_NAME = 90, 16
_NOISE = re.compile(r"^void |\(anonymous namespace\)::|at::native::|(?<=.{12})\(.*")


def profile(
    worker: Annotated[
        str | None, Argument(help="A role or a worker. Default: decode, or server.")
    ] = None,
    steps: Annotated[int, Option(metavar="N", help="Forward passes to capture.")] = 10,
    conc: Annotated[str | None, Option(metavar="N", help="Default: the sweep's highest.")] = None,
    isl: Annotated[str | None, Option(metavar="TOKENS", help="Default: the sweep's.")] = None,
    osl: Annotated[str | None, Option(metavar="TOKENS", help="Default: the sweep's.")] = None,
    name: options.Name = None,
    set_: options.Set = None,
    to: options.Out = None,
    json: options.Json = False,
) -> None:
    """Capture a few steps of one worker under load, as a trace for each of its GPUs."""
    changes = [*options.overrides(set_, conc), *options.shorthands("sweep", isl=isl, osl=osl)]
    traces = api.attach(name, on_event=Terminal()).profile(worker, steps=steps, out=to, set=changes)
    if json:
        paths = [str(path.absolute()) for path in traces]
        print_json({"out": str(traces[0].parents[2].absolute()), "traces": paths})
    else:
        out.print("\n".join(map(str, traces)))
        say(f"Next: orch kernels {shlex.quote(str(traces[0].parents[2]))}")


def kernels(
    a: Annotated[Path, Argument(help="A trace, or a folder for the first trace in it.")],
    b: Annotated[Path | None, Argument(help="A second one, to show the change.")] = None,
    top: Annotated[int, Option(min=1, metavar="N", help="How many kernels to list.")] = 15,
    json: options.Json = False,
) -> None:
    """Show the time by kind and by kernel in a profiler's trace, or the change between two."""
    traces, found, notes = api.kernels(a, b)
    if json:
        about = [_about(trace) for trace in traces]
        before = {"before": about[0]} if b else {}
        print_json(about[-1] | before | {"kernels": found, "notes": notes})
        return
    for label, trace in zip(("A: ", "B: ") if b else ("",), traces, strict=True):
        out.print(f"{label}{trace.path}")
    if traces[0].simulated:
        out.print(
            wrapped("These figures are simulated, and predict no performance."), style="yellow"
        )
    if traces[0].device == "CPU":
        out.print(wrapped("There is no GPU kernel, so these are the CPU operators' own times."))
    out.print()
    (_print_change if b else _print_one)(traces, found[:top])
    for note in notes:
        out.print(wrapped(f"{note}."), style="yellow")


def _about(trace: "Trace") -> dict[str, Any]:
    shown = {key: value for key, value in vars(trace).items() if key != "kernels"}
    return shown | {"path": str(trace.path.absolute())}


def _print_one(traces: "list[Trace]", found: list[Any]) -> None:
    kinds = traces[0].kinds
    whole = sum(kinds.values()) or 1
    rows = [(kind, _ms(us), f"{us / whole:.1%}") for kind, us in kinds.items() if us]
    print_table(("kind", "ms", "share"), rows, right=(1, 2))
    out.print()
    busy = whole - kinds["idle"] or 1
    each = [
        (_ms(k.total_us), f"{k.total_us / busy:.1%}", k.calls, k.kind, _brief(k.name))
        for k in found
    ]
    print_table(("ms", "of busy", "calls", "kind", "kernel"), each, right=range(3))


def _print_change(traces: "list[Trace]", found: list[Any]) -> None:
    a, b = (trace.kinds | {"first to last": trace.span_us} for trace in traces)
    rows = [
        (
            kind,
            _ms(a[kind]),
            _ms(b[kind]),
            _ms(b[kind] - a[kind], "+"),
            f"{b[kind] / a[kind] - 1:+.1%}" if 10 * a[kind] > b[kind] else "",
        )
        for kind in a
        if a[kind] or b[kind]
    ]
    print_table(("kind", "A ms", "B ms", "change", ""), rows, right=range(1, 5))
    out.print()
    each = [
        (
            _ms(k.change_us, "+"),
            _ms(k.total_us_before),
            _ms(k.total_us),
            f"{k.calls_before}/{k.calls}",
            _brief(k.name),
        )
        for k in found
    ]
    print_table(("change", "A ms", "B ms", "calls", "kernel"), each, right=range(4))


def _ms(microseconds: float, sign: str = "") -> str:
    return f"{microseconds / 1000:{sign}.3f}"


def _brief(name: str) -> str:
    """A kernel's name may be a thousand characters of templates. --json has it whole."""
    room = (
        min(max(out.width - 44, _SHORTEST_NAME), _LONGEST_NAME)
        if out.is_terminal
        else _LONGEST_NAME
    )
    text = "".join(filter(str.isprintable, _NOISE.sub("", name))).replace(" ", "")
    return (
        text
        if len(text) <= room
        else f"{text[: room * 2 // 3]}...{text[room * 2 // 3 + 3 - room :]}"
    )
