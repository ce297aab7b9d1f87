"""A process as shell text, for reading. Nothing that orch runs goes through a shell."""

import functools
import itertools
import shlex
from collections.abc import Callable, Sequence

from orchestrator.spec.plan.model import Process


def process_text(process: Process) -> str:
    exports = (f"export {name}={shlex.quote(value)}" for name, value in process.env.items())
    lines = [*files_text(process), *exports, *process.setup.splitlines()]
    return "\n".join([*lines, command_text(process.argv, abbreviate=True)])


def files_text(process: Process, quote: Callable[[str], str] = shlex.quote) -> list[str]:
    """The lines of shell that write its files."""
    lines = [shlex.join(["mkdir", "-p", "-m", "700", *process.folders])] if process.folders else []
    for path, text in process.files.items():
        lines.append(f"printf %s {quote(text)} >{shlex.quote(path)}")
    return lines


def command_text(
    argv: Sequence[str], *, abbreviate: bool = False, quote: Callable[[str], str] = shlex.quote
) -> str:
    """One flag to a line. `abbreviate` writes 1 2 ... 512 as $(seq 1 512)."""
    starts = [n for n, word in enumerate(argv) if n == 0 or word[:2] == "--"]
    lines = (tuple(argv[start:end]) for start, end in itertools.pairwise([*starts, len(argv)]))
    return " \\\n  ".join(_line(words, abbreviate, quote) for words in lines)


@functools.lru_cache(maxsize=256)  # the workers of a group share nearly all their lines
def _line(words: tuple[str, ...], abbreviate: bool, quote: Callable[[str], str]) -> str:
    if abbreviate and len(words) > 9 and words[1:] == tuple(map(str, range(1, len(words)))):
        return f"{shlex.quote(words[0])} $(seq 1 {len(words) - 1})"
    return " ".join(map(quote, words))
