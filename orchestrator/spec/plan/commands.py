"""Writes a process as shell text for a user to read. orch itself runs nothing through a shell."""

import functools
import itertools
import shlex
from collections.abc import Callable, Sequence

from orchestrator.spec.plan.model import Process


def process_text(process: Process) -> str:
    """Return shell text that writes the process's files, sets its variables and runs it."""
    exports = (f"export {name}={shlex.quote(value)}" for name, value in process.env.items())
    lines = [*files_text(process), *exports, *process.setup.splitlines()]
    return "\n".join([*lines, command_text(process.argv, abbreviate=True)])


def files_text(process: Process, quote: Callable[[str], str] = shlex.quote) -> list[str]:
    """Return the lines of shell that create the process's folders and write its files."""
    lines = [shlex.join(["mkdir", "-p", "-m", "700", *process.folders])] if process.folders else []
    for path, text in process.files.items():
        lines.append(f"printf %s {quote(text)} >{shlex.quote(path)}")
    return lines


def command_text(
    argv: Sequence[str], *, abbreviate: bool = False, quote: Callable[[str], str] = shlex.quote
) -> str:
    """Return a command as shell text, with one flag on each line.

    With `abbreviate`, the values 1 2 ... 512 are written as $(seq 1 512).
    """
    starts = [index for index, word in enumerate(argv) if index == 0 or word.startswith("--")]
    lines = (tuple(argv[start:end]) for start, end in itertools.pairwise([*starts, len(argv)]))
    return " \\\n  ".join(_line(words, abbreviate, quote) for words in lines)


@functools.lru_cache(maxsize=256)  # The workers of a group share nearly all their lines.
def _line(words: tuple[str, ...], abbreviate: bool, quote: Callable[[str], str]) -> str:
    if abbreviate and len(words) > 9 and words[1:] == tuple(map(str, range(1, len(words)))):
        return f"{shlex.quote(words[0])} $(seq 1 {len(words) - 1})"
    return " ".join(map(quote, words))
