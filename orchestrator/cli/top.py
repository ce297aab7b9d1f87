"""`orch top`: a live view of each worker."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from orchestrator import api
from orchestrator.cli import options
from orchestrator.cli.output import out, print_json, wrapped
from orchestrator.cli.tables import print_table
from orchestrator.cli.terminal import Terminal

if TYPE_CHECKING:
    from orchestrator.deploy.telemetry.activity import Activity

_HEADERS = ("", "run", "wait", "cache", "out/s", "in/s", "req/s", "GPU", "watts", "host")
_FULL = 0.9


def top(name: options.Name = None, json: options.Json = False) -> None:
    """Watch each worker's throughput, queues, cache and GPUs. Into a pipe, it prints once."""
    deployment = api.attach(name, on_event=Terminal())
    with contextlib.closing(deployment.watch()) as watched:
        if json:
            workers = list(map(dataclasses.asdict, next(watched)))
            print_json(
                {"name": deployment.name, "simulated": deployment.simulated, "workers": workers}
            )
        elif not out.is_interactive:
            out.print(deployment.title)
            print_table(_HEADERS, map(_row, found := next(watched)), right=range(1, 9))
            out.print(*_remarks(found), sep="\n", end="\n" * bool(_remarks(found)))
        else:
            heading = Text.assemble((deployment.title, "bold"), ("  Ctrl-C ends this", "dim"))
            with (
                contextlib.suppress(KeyboardInterrupt),
                Live(heading, console=out, auto_refresh=False) as live,
            ):
                live.refresh()
                for activities in watched:
                    live.update(
                        Group(heading, _table(activities), *_remarks(activities)), refresh=True
                    )


def _table(activities: Sequence["Activity"]) -> RenderableType:
    """A narrow window loses the last columns."""
    rows = [tuple(map(Text, _HEADERS)), *map(_row, activities)]
    table, room = Table(box=None, pad_edge=False, header_style="bold"), out.width + 2
    for number, cells in enumerate(zip(*rows, strict=True)):
        if (room := room - max(map(len, cells)) - 2) >= 0:
            table.add_column(cells[0], justify="right" if 0 < number < 9 else "left", no_wrap=True)
    for row in rows[1:]:
        table.add_row(*row[: len(table.columns)])
    return table


def _row(found: "Activity") -> tuple[Text, ...]:
    def cell(value: float | None, form: str, style: str = "") -> Text:
        return Text("-", "dim") if value is None else Text(format(value, form), style)

    return (
        Text(found.name),
        cell(found.running, ",.0f"),
        cell(found.waiting, ",.0f", "yellow" if found.waiting else ""),
        cell(found.kv_usage, ".0%", "red" if (found.kv_usage or 0) >= _FULL else ""),
        cell(found.output_token_rate, ",.0f"),
        cell(found.prompt_token_rate, ",.0f"),
        cell(found.request_rate, ",.1f"),
        cell(found.gpu_busy, ".0%", "red" if found.throttled_gpus else ""),
        cell(found.power_w, ",.0f"),
        Text(found.host),
    )


def _remarks(activities: Sequence["Activity"]) -> list[Text]:
    hot = (
        f"{x.name} has {x.throttled_gpus} throttled GPUs" for x in activities if x.throttled_gpus
    )
    silent = (
        f"{x.name} gives no metrics: {x.problem}. See `orch status`."
        for x in activities
        if x.problem
    )
    return [Text(wrapped(line).plain, "yellow") for line in (*hot, *silent)]
