"""Reads the rows of a JSON list or of JSON Lines one at a time, each with its line's number."""

import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.filesystem import open_text

CHUNK = 1 << 20
MAX_ROW = 1 << 25  # characters

_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")  # Files that were joined have a mark at each start.
_UNDECODED = re.compile("[\udc80-\udcff]")
_decode = json.JSONDecoder(strict=False).raw_decode


def rows_in(path: Path) -> Iterator[tuple[int, object]]:
    try:
        yield from _rows(path)
    except UnicodeError:
        raise _bad(path, None, "is not UTF-8 or UTF-16 text", "Save it as UTF-8 JSON.") from None
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        raise _bad(path, None, f"cannot be read: {why}", "Check the path and the file.") from None


def _rows(path: Path) -> Iterator[tuple[int, object]]:
    text, at, line, has_ended, depth = "", 0, 1, False, 0
    with open_text(path, "surrogateescape") as file:
        while not (has_ended and at == len(text)):
            gap = _BETWEEN.match(text, at)
            assert gap  # It may be empty.
            line, at = line + gap[0].count("\n"), gap.end()
            depth += gap[0].count("[") - gap[0].count("]")
            try:
                value, end = _decode(text, at)
            except (ValueError, RecursionError) as error:
                # A row that the chunk has cut short fails at its end, or in an open string.
                is_cut = getattr(error, "pos", 0) > len(text) - 16 or "Unterminated" in str(error)
                if at < len(text) and (has_ended or not is_cut or len(text) - at > MAX_ROW):
                    raise _syntax_error(path, line, error, len(text) - at > MAX_ROW) from None
                more = file.read(max(CHUNK, len(text) - at))
                text, at, has_ended = text[at:] + more, 0, not more
                continue
            if not text.isascii() and _UNDECODED.search(text, at, end):
                raise _bad(path, line, "the row that starts here is not UTF-8", "Save it as UTF-8.")
            yield line, value
            line, at = line + text.count("\n", at, end), end
    if depth:
        raise _bad(path, line, "ends before its list does", "Check that it was copied whole.")


def _syntax_error(path: Path, line: int, error: Exception, is_too_long: bool) -> InputError:
    if is_too_long:
        return _bad(
            path,
            line,
            f"has a row of over {MAX_ROW >> 20} MiB",
            "Give a list of rows, or one to a line.",
        )
    why = getattr(error, "msg", "it is nested too deeply").removesuffix(" starting at")
    remedy = "Mend or remove it. A dataset is a JSON list or JSON Lines, and not CSV or Parquet."
    return _bad(path, line, f"the row that starts here is not JSON: {why}", remedy)


def _bad(path: Path, line: int | None, message: str, remedy: str) -> InputError:
    return InputError.of("bad-dataset", message, remedy, Origin(str(path), line))
