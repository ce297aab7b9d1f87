"""Prints tables that stay readable at any width, and never cut a number or a name in two."""

from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len
from rich.console import JustifyMethod
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from orchestrator.cli.terminal.output import out

_UNLIMITED_WIDTH = 10_000
_COLUMN_GAP = 2
_INDENT = 2
_LONGEST_UNBROKEN_WORD = 32  # A longer word, such as a path, may be broken across lines.

_Cells = Sequence[Text]


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()
) -> None:
    """Print a table to stdout, with the columns whose indexes are in `right` aligned to the right.

    If a terminal is too narrow for the columns, each row is printed as a block of labelled values.
    In a file or a pipe, each row stays on one line.
    """
    cells = [[cell if isinstance(cell, Text) else Text(str(cell)) for cell in row] for row in rows]
    columns = [
        [Text(header), *(row[index] for row in cells)] for index, header in enumerate(headers)
    ]
    if widths := _fit_columns(columns, out.width if out.is_terminal else _UNLIMITED_WIDTH):
        _print_grid(headers, cells, widths, right)
    else:
        _print_blocks(headers, cells)


def _fit_columns(columns: Sequence[_Cells], total_width: int) -> list[int] | None:
    """Return a width for each column so that all fit, or None if that would break a word.

    The widest columns are narrowed first, and their text then wraps.
    """
    widths = [_widest(cell.plain.splitlines() for cell in column) for column in columns]
    minimums = [
        min(_widest(cell.plain.split() for cell in column), _LONGEST_UNBROKEN_WORD)
        for column in columns
    ]
    excess = sum(widths) + _COLUMN_GAP * (len(columns) - 1) - total_width
    for _ in range(excess):
        shrinkable = [index for index, width in enumerate(widths) if width > minimums[index]]
        if not shrinkable:
            return None
        widths[max(shrinkable, key=lambda index: widths[index])] -= 1
    return widths


def _widest(cells: Iterable[Iterable[str]]) -> int:
    """Return the width on screen of the longest piece of text in any of the cells."""
    return max((cell_len(piece) for pieces in cells for piece in pieces), default=1)


def _print_grid(
    headers: Sequence[str], rows: Sequence[_Cells], widths: Sequence[int], right: Collection[int]
) -> None:
    """Print the rows in columns of these widths, with no spaces at the ends of the lines."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for index, (header, width) in enumerate(zip(headers, widths, strict=True)):
        side: JustifyMethod = "right" if index in right else "left"
        grid.add_column(header, width=width, justify=side, overflow="fold")
    for row in rows:
        grid.add_row(*row)
    for line in out.render_lines(grid, out.options.update_width(_UNLIMITED_WIDTH), pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        out.print(text)


def _print_blocks(headers: Sequence[str], rows: Sequence[_Cells]) -> None:
    """Print each row as a block of "header: value" pairs, for a window too narrow for columns."""
    labels = [" ".join(header.split()) for header in headers]
    for row in rows:
        title, *fields = (
            Text.assemble((f"{label}: " if label else "", "dim"), cell)
            for label, cell in zip(labels, row, strict=True)
            if cell
        )
        out.print(title, style="bold")
        for line in _pack(fields, out.width - _INDENT):
            out.print(Padding.indent(line, _INDENT), soft_wrap=False)


def _pack(fields: _Cells, width: int) -> list[Text]:
    """Join the fields into as few lines of this width as possible, keeping each field whole."""
    lines: list[Text] = []
    for field in fields:
        if lines and lines[-1].cell_len + _COLUMN_GAP + field.cell_len <= width:
            lines[-1].append(" " * _COLUMN_GAP).append(field)
        else:
            lines.append(Text.assemble(field, overflow="fold"))
    return lines
