"""Shows the table of `orch top`: each worker's throughput, queues, KV cache and GPUs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from orchestrator.cli.terminal.output import out, wrap
from orchestrator.cli.terminal.tables import print_table

if TYPE_CHECKING:
    from orchestrator.api.deployments import Deployment
    from orchestrator.deploy.telemetry.activity import Activity

_HEADERS = ("", "running", "queued", "KV used", "out/s", "in/s", "req/s", "GPU", "watts", "host")
_NUMBER_COLUMNS = range(1, 9)
_COLUMN_GAP = 2
_NEARLY_FULL = 0.9  # A KV cache whose usage reaches this fraction is shown in red.


def activity_document(deployment: Deployment, activities: Sequence[Activity]) -> dict[str, Any]:
    """Return the data that `orch top --json` prints."""
    workers = list(map(dataclasses.asdict, activities))
    return {"name": deployment.name, "simulated": deployment.simulated, "workers": workers}


def print_activity(title: str, activities: Sequence[Activity]) -> None:
    """Print the table of the workers' activity once, for a file or a pipe."""
    out.print(title)
    print_table(_HEADERS, map(_row, activities), right=_NUMBER_COLUMNS)
    for warning in _warnings(activities):
        out.print(warning)


def show_live_activity(title: str, samples: Iterable[Sequence[Activity]]) -> None:
    """Redraw the table of the workers' activity for each sample, until the user presses Ctrl-C."""
    heading = Text.assemble((title, "bold"), ("  Ctrl-C quits", "dim"))
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(heading, console=out, auto_refresh=False) as live,
    ):
        live.refresh()
        for activities in samples:
            live.update(Group(heading, _table(activities), *_warnings(activities)), refresh=True)


def _table(activities: Sequence[Activity]) -> Table:
    """Build the live table, without the last columns if the window is too narrow for them."""
    rows = list(map(_row, activities))
    table = Table(box=None, pad_edge=False, header_style="bold")
    width = -_COLUMN_GAP
    for index, header in enumerate(_HEADERS):
        width += _COLUMN_GAP + max([len(header), *(len(row[index]) for row in rows)])
        if width > out.width:
            break
        is_number = index in _NUMBER_COLUMNS
        table.add_column(Text(header), justify="right" if is_number else "left", no_wrap=True)
    for row in rows:
        table.add_row(*row[: len(table.columns)])
    return table


def _row(activity: Activity) -> tuple[Text, ...]:
    return (
        Text(activity.name),
        _number(activity.running, ",.0f"),
        _number(activity.waiting, ",.0f", "yellow" if activity.waiting else ""),
        _number(
            activity.kv_usage, ".0%", "red" if (activity.kv_usage or 0) >= _NEARLY_FULL else ""
        ),
        _number(activity.output_token_rate, ",.0f"),
        _number(activity.prompt_token_rate, ",.0f"),
        _number(activity.request_rate, ",.1f"),
        _number(activity.gpu_busy, ".0%", "red" if activity.throttled_gpus else ""),
        _number(activity.power_w, ",.0f"),
        Text(activity.host),
    )


def _number(value: float | None, format_spec: str, style: str = "") -> Text:
    return Text("-", "dim") if value is None else Text(format(value, format_spec), style)


def _warnings(activities: Sequence[Activity]) -> list[Text]:
    """Return a line for each worker that has throttled GPUs, and for each without metrics."""
    throttled = [
        f"{activity.name} has {activity.throttled_gpus} throttled GPUs"
        for activity in activities
        if activity.throttled_gpus
    ]
    silent = [
        f"{activity.name} has no metrics: {activity.problem}. See `orch status`."
        for activity in activities
        if activity.problem
    ]
    return [Text(wrap(line).plain, "yellow") for line in (*throttled, *silent)]
