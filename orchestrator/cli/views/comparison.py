"""Shows what `orch compare` concluded about two sets of results, and whether its gate passed."""

import itertools
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from orchestrator.cli.terminal.output import out, print_wrapped
from orchestrator.cli.terminal.tables import print_table
from orchestrator.results.comparison.compare import ComparisonOutcome
from orchestrator.results.comparison.gate import Gate
from orchestrator.results.comparison.text import SIMULATED, closing_notes, tables_of

_VERDICT_STYLES = {"better": "green", "worse": "bold red", "inconclusive": "yellow"}
_MAX_REASONS = 12


def print_comparison(outcome: ComparisonOutcome) -> None:
    """Print the names of the two sides, the tables that compare them, and any closing notes."""
    if outcome.a:
        out.print(f"A: {outcome.a}\nB: {outcome.b}")
    if outcome.simulated:
        print_wrapped(SIMULATED, "yellow")
    for title, headers, rows in tables_of(outcome):
        print_wrapped(f"\n{title}", "bold")
        cells = [[Text(cell, _VERDICT_STYLES.get(cell, "")) for cell in row] for row in rows]
        if "verdict" in headers and out.is_terminal:
            print_table(headers[1:], _first_column_as_headings(cells))
        else:
            print_table(headers, cells)
    if notes := closing_notes(outcome):
        print_wrapped("\n".join(["", *notes]))


def _first_column_as_headings(rows: Sequence[Sequence[Text]]) -> Iterator[Sequence[Text]]:
    """Yield the rows without their first column, whose values become headings above their rows.

    With that column, the table would be too wide for most windows.
    """
    blanks = [Text()] * (len(rows[0]) - 2) if rows else []
    for heading, group in itertools.groupby(rows, key=lambda row: row[0].plain):
        yield [Text(heading, "bold"), *blanks]
        yield from (row[1:] for row in group)


def print_gate(gate: Gate, console: Console) -> None:
    """Print whether the check for regressions passed, with its first reasons and its advice."""
    console.print()
    print_wrapped(gate.summary, "bold green" if gate.passed else "bold red", console)
    lines = [f"  {reason}" for reason in gate.reasons[:_MAX_REASONS]]
    if len(gate.reasons) > _MAX_REASONS:
        lines.append(f"  --json lists {len(gate.reasons) - _MAX_REASONS} more.")
    if gate.advice:
        lines.append(gate.advice)
    for line in lines:
        print_wrapped(line, console=console)
