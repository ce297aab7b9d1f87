"""Commands that read the folders of runs."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text
from typer import Argument, Option

from orchestrator import api
from orchestrator.cli import options
from orchestrator.cli.output import err, out, print_json, wrapped
from orchestrator.cli.ranking_view import print_ranking
from orchestrator.cli.tables import print_table
from orchestrator.cli.terminal import Terminal
from orchestrator.spec.diagnostics import EXIT_INVALID, InputError, Origin

if TYPE_CHECKING:
    from orchestrator.results.comparison.compare import ComparisonOutcome
    from orchestrator.results.comparison.gate import Gate

_STYLES = {"better": "green", "worse": "bold red", "inconclusive": "yellow"}
_RESULTS = "a folder of results, a name or a tag of past runs, or another tool's result file"
_METRIC_HELP = "Compare only this, such as p99_ttft_ms or accuracy. Repeatable."
_BAND_HELP = (
    "What counts as the same, and the loss that a gate must rule out, such as 5% or "
    "median_ttft_ms=20%. Repeatable. Default: 3%, and 10% for a gate."
)
_NOISE_HELP = "One repeat's known deviation, such as 1% or median_tpot_ms=1.7%. Repeatable."
_GATE_HELP = "Exit 3 unless a regression is ruled out. A name's baseline is its last run to pass."
_ACCEPT_HELP = "Make B, or the name's last run, the baseline of the gate from now on."
_MOST_REASONS = 12


@dataclass(frozen=True)
class CriteriaOptions:
    metric: Annotated[list[str] | None, Option(metavar="KEY", help=_METRIC_HELP)] = None
    band: Annotated[list[str] | None, Option(metavar="PERCENT", help=_BAND_HELP)] = None
    noise: Annotated[list[str] | None, Option(metavar="PERCENT", help=_NOISE_HELP)] = None

    def keywords(self) -> dict[str, Any]:
        return {
            "metrics": re.findall(r"[^\s,]+", " ".join(self.metric or ())),
            "band": _fractions_by_metric(self.band or (), "--band"),
            "noise": _fractions_by_metric(self.noise or (), "--noise"),
        }


def _fractions_by_metric(given: Sequence[str], option: str) -> dict[str, float]:
    """Parse values such as "1%,median_tpot_ms=2%". The name "" stands for any metric."""
    fractions = {}
    for item in ",".join(given).split(",") if given else ():
        metric, _, percentage = item.rpartition("=")
        fractions[metric.strip()] = _fraction(percentage, option)
    return fractions


def _fraction(text: str, option: str) -> float:
    if found := re.fullmatch(r"(\d{1,2}(\.\d+)?|\.\d+) ?%", text.strip(), re.ASCII):
        return float(found[1]) / 100
    message = f'"{text}" is not a percentage below 100'
    raise InputError.of("bad-value", message, "Write it with its sign: 1.5%.", Origin(option))


def compare(
    a: Annotated[str, Argument(help=f"The baseline: {_RESULTS}.")],
    criteria: CriteriaOptions,
    b: Annotated[
        str | None, Argument(help="Without it: a suite's two variants, or a name's last two runs.")
    ] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print it for a pull request.")] = False,
    fail_on_regression: Annotated[bool, Option("--fail-on-regression", help=_GATE_HELP)] = False,
    accept: Annotated[bool, Option("--accept", help=_ACCEPT_HELP)] = False,
    json: options.Json = False,
) -> None:
    """Say whether B is better than A, worse or the same, against their noise."""
    from orchestrator.results.comparison.text import as_markdown

    keywords = criteria.keywords()
    if accept:
        folder = api.accept(b or a, metrics=keywords["metrics"])
        if json:
            print_json({"accepted": str(folder.absolute())})
        else:
            out.print(wrapped(f"{folder} is now the baseline for later runs of its name."))
        return
    outcome = api.compare(a, b, **keywords, gate=fail_on_regression)
    page = as_markdown(outcome, with_gate=fail_on_regression)
    if json:
        print_json(vars(outcome) | ({"markdown": page} if markdown else {}))
    elif markdown:
        print(page, end="")
    else:
        _print_outcome(outcome)
    if fail_on_regression:
        # Beside JSON or Markdown, which have the gate in them, this is for whoever reads the log.
        console = err if json or markdown else out
        _print_gate(outcome.gate, console)
        is_by_name = not (b or os.path.lexists(a))
        if is_by_name and outcome.a and not outcome.refused and not outcome.passes_gate:
            command = f"orch compare {shlex.quote(a)} --accept"
            console.print(f"To make this run the baseline anyway: {command}")
    if outcome.refused or (fail_on_regression and not outcome.passes_gate):
        raise typer.Exit(EXIT_INVALID)


def _print_gate(gate: "Gate", console: Console) -> None:
    console.print()
    console.print(wrapped(gate.summary, console), style="bold green" if gate.passed else "bold red")
    lines = [f"  {reason}" for reason in gate.reasons[:_MOST_REASONS]]
    if others := len(gate.reasons[_MOST_REASONS:]):
        lines.append(f"  --json lists {others} more.")
    if gate.advice:
        lines.append(gate.advice)
    for line in lines:
        console.print(wrapped(line, console))


def _print_outcome(outcome: "ComparisonOutcome") -> None:
    from orchestrator.results.comparison.text import SIMULATED, closing_notes, tables_of

    if outcome.a:
        out.print(f"A: {outcome.a}\nB: {outcome.b}")
    if outcome.simulated:
        out.print(wrapped(SIMULATED), style="yellow")
    for title, headers, rows in tables_of(outcome):
        out.print(wrapped(f"\n{title}"), style="bold")
        cells = [[Text(x, _STYLES.get(x, "")) for x in row] for row in rows]
        if "verdict" in headers and out.is_terminal:
            print_table(headers[1:], _under_their_points(cells))
        else:
            print_table(headers, cells)
    if sentences := closing_notes(outcome):
        out.print(wrapped("\n".join(["", *sentences])))


def _under_their_points(rows: Sequence[Sequence[Text]]) -> Iterator[Sequence[Text]]:
    """A column for the point would make the table too wide for most windows."""
    for point, own in itertools.groupby(rows, key=lambda row: row[0].plain):
        yield [Text(point, "bold"), *[Text()] * (len(rows[0]) - 2)]
        yield from (row[1:] for row in own)


def report(
    folders: Annotated[list[str], Argument(help=f"Each is {_RESULTS}. Two are also compared.")],
    criteria: CriteriaOptions,
    to: Annotated[
        Path | None,
        Option("--out", metavar="FILE", help="Default: report.html, in the folder if it is one."),
    ] = None,
    slo: Annotated[str | None, Option(metavar="LIMITS", help=options.SLO_HELP)] = None,
    json: options.Json = False,
) -> None:
    """Write one HTML file with the ranking, charts, verdicts and commands. It needs no network."""
    path = api.report(*folders, out=to, slo=slo, **criteria.keywords())
    rankings = api.rank(*folders, slo=slo)
    if json:
        print_json({"report": str(path.absolute()), "rankings": [x.as_json() for x in rankings]})
        return
    for ranking in rankings if slo else ():  # Without it, a script may be reading the path.
        print_ranking(ranking)
    out.print(str(path))


def export(
    folder: Annotated[Path, Argument(help="A run's or a suite's folder.", show_default=False)],
    to: Annotated[
        Path | None, Option("--out", metavar="DIR", help="Default: export, in that folder.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Write the points as InferenceX's raw and aggregated JSON, and as CSV."""
    files = api.export(folder, out=to, on_event=Terminal())
    if json:
        print_json({"files": [str(path.absolute()) for path in files]})
    else:
        out.print("\n".join(map(str, files)))
