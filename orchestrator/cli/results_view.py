"""The summary of a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from orchestrator.cli.output import out, print_table, table

_STYLES = {"valid": "green", "unverified": "yellow", "invalid": "bold red", "note": "bold"}
_HEADERS = (
    "conc", "done", "output\ntok/s", "total\ntok/s", "total\n/GPU", "tok/s\n/user",
    "TTFT\np50 ms", "TPOT\np50 ms", "verdict",
)  # fmt: skip


def print_points(name: str, points: Sequence[Mapping[str, Any]]) -> None:
    first = points[0]
    out.print(f"\n{name}: {first['isl']} in, {first['osl']} out", style="bold")
    if any(point["simulated"] for point in points):
        out.print("These figures are simulated, and predict no performance.", style="yellow")
    print_table(table(_HEADERS, map(_row, points), right=range(len(_HEADERS) - 1)))
    for point in points:
        if (goodput := point["request_goodput:"]) is not None:
            rates = f"{goodput:.2f} of {point['request_throughput']:.2f} requests/s"
            out.print(f"goodput at {point['max_concurrency']}: {rates}")
    sharing: dict[tuple[str, str], list[str]] = {}
    for point in points:
        said = [(point["verdict"], reason) for reason in point["reasons"]]
        for pair in (*said, *(("note", note) for note in point["notes"])):
            sharing.setdefault(pair, []).append(str(point["max_concurrency"]))
    for (verdict, reason), where in sharing.items():
        label = (f"{verdict} at {', '.join(dict.fromkeys(where))}: ", _STYLES[verdict])
        out.print(Text.assemble(label, reason))


def print_eval(result: Mapping[str, Any]) -> None:
    label = " (simulated)" if result["simulated"] else ""
    score = f"{result['task']}{label}: {result['score']:.4f} {result['metric']}"
    sample = f"{result['samples']} samples at concurrency {result['concurrency']}"
    gate = ("no threshold", "yellow")
    if (threshold := result["threshold"]) is not None:
        gate = (
            (f"passes {threshold}", "green")
            if result["passed"]
            else (f"is below {threshold}", "bold red")
        )
    out.print(Text.assemble(f"\n{score}, {sample}: ", gate))
    differences = [d for d in result.get("differences", ()) if d["name"] != "mode"]
    if names := dict.fromkeys(difference["name"] for difference in differences):
        out.print(f"Accuracy and throughput have different settings of: {', '.join(names)}")


def _row(point: Mapping[str, Any]) -> tuple[object, ...]:
    gpus, tpot = sum(point["gpus"].values()), point["median_tpot_ms"]
    return (
        point["max_concurrency"],
        f"{point['completed']}/{point['num_prompts']}",
        _rate(point["output_throughput"]),
        _rate(point["total_token_throughput"]),
        _rate(point["total_token_throughput"] / gpus) if gpus else "-",
        _rate(1000 / tpot) if tpot else "-",
        f"{point['median_ttft_ms']:.1f}" if point["completed"] else "-",
        f"{tpot:.2f}" if tpot else "-",
        Text(point["verdict"], _STYLES[point["verdict"]]),
    )


def _rate(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"
