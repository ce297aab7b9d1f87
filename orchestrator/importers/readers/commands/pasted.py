"""Turns text that people copy from a web page into a shell script. Every line keeps its number."""

import functools
import re
from collections.abc import Mapping

from orchestrator.importers.readers.commands.shell.variables import Unknown, Unknowns
from orchestrator.spec.diagnostics import Origin

_CODE_FENCE = re.compile(r"\s*(?:```|~~~)+\s*\{?(?P<language>\w*)")
_SHELL_LANGUAGES = ("", "bash", "sh", "shell", "zsh", "console", "text", "code")
# This matches a shell's prompt, a notebook's "!" before a command, and a comment in backticks.
_DECORATION = re.compile(r"^\s*(\$ |!(?=python|vllm))|`#[^`]*`")
# In a shell, a space or a comment after a backslash ends the command. A page never means that.
_CONTINUATION = re.compile(r"\\[ \t]*(?:[ \t]#.*)?$")
_PLACEHOLDER = re.compile(
    r"(?<![<\w])<(?P<angled>[A-Za-z][\w ./:,()-]{0,60}[\w)]|[A-Za-z])>"
    r"|(?<!\$)\{(?P<braced>[A-Za-z_]\w+)\}"
)
# This replaces a no-break space, and removes invisible characters and those that `shell/` reserves.
_CLEANUP = str.maketrans("\xa0", " ", "\0\u200b\ufeff\ue000\ue001\ue002")


def as_shell_script(text: str, file: str, unknowns: Unknowns, pinned: Mapping[str, str]) -> str:
    """Return a file's text without Markdown, prompts and the like, so that a shell could read it.

    A placeholder such as <model> or {model} gets its value from `pinned`, which holds the values of
    --var. A placeholder without a value is marked as unknown.
    """

    def fill(line_number: int, match: re.Match[str]) -> str:
        name = re.sub(r"\W", "_", match["angled"] or match["braced"])
        why = "is a placeholder, or lacks its $" if match["braced"] else "is a placeholder"
        unknown = Unknown(match[0], why, Origin(file, line_number), name)
        return pinned.get(name) or unknowns.mark(unknown)

    lines = re.split(r"\r\n?|\n", text.translate(_CLEANUP))
    if not text.startswith("#!") and any(map(_CODE_FENCE.match, lines)):
        lines = _only_shell_blocks(lines)
    script: list[str] = []
    for number, line in enumerate(lines, 1):
        if not line.lstrip().startswith("#"):
            code = _CONTINUATION.sub(r"\\", _DECORATION.sub("", line))
            script.append(_PLACEHOLDER.sub(functools.partial(fill, number), code))
        elif script and script[-1].endswith("\\"):
            script.append("\\")  # A comment among the lines of a command does not end the command.
        else:
            script.append(line.rstrip("\\"))
    return "\n".join(script) + "\n"


def _only_shell_blocks(markdown: list[str]) -> list[str]:
    """Blank every line of a Markdown page that is outside its code blocks of shell."""
    language = None  # This is None outside a code block.
    lines = []
    for line in markdown:
        fence = _CODE_FENCE.match(line)
        if fence:
            language = fence["language"].lower() if language is None else None
        lines.append(line if language in _SHELL_LANGUAGES and not fence else "")
    return lines
