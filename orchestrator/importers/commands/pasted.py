"""Makes shell of what people copy from a page. Every line keeps its number."""

import re
from collections.abc import Mapping

from orchestrator.importers.shell.variables import Unknown, Unknowns
from orchestrator.spec.diagnostics import Origin

_FENCE = re.compile(r"\s*(?:```|~~~)+\s*\{?(\w*)")
_SHELLS = ("", "bash", "sh", "shell", "zsh", "console", "text", "code")
# A prompt, a notebook's mark, or a comment in backticks.
_NO_CODE = re.compile(r"^\s*(\$ |!(?=python|vllm))|`#[^`]*`")
# A comment after a backslash ends the command in a shell, but that is never what a page means.
_CONTINUED = re.compile(r"\\[ \t]*(?:[ \t]#.*)?$")
_PLACEHOLDER = re.compile(
    r"(?<![<\w])<([A-Za-z][\w ./:,()-]{0,60}[\w)]|[A-Za-z])>|(?<!\$)\{([A-Za-z_]\w+)\}"
)
# The last three stand for other things while a script is followed.
_TYPOGRAPHY = str.maketrans("\xa0", " ", "\0\u200b\ufeff\ue000\ue001\ue002")


def as_shell(text: str, file: str, unknowns: Unknowns, given: Mapping[str, str]) -> str:
    """`given` may fill in a placeholder, such as <model> or {model}."""
    lines = re.split(r"\r\n?|\n", text.translate(_TYPOGRAPHY))
    if not text.startswith("#!") and any(map(_FENCE.match, lines)):
        lines = _fenced(lines)
    found: list[str] = []
    for number, line in enumerate(lines, 1):

        def unknown(match: re.Match[str], number: int = number) -> str:
            name = re.sub(r"\W", "_", match[1] or match[2])
            why = "is a placeholder" + ", or lacks its $" * bool(match[2])
            return given.get(name) or unknowns.mark(
                Unknown(match[0], why, Origin(file, number), name)
            )

        is_continuing = bool(found) and found[-1].endswith("\\")
        if line.lstrip().startswith("#"):
            found.append("\\" if is_continuing else line.rstrip("\\"))
        else:
            code = _CONTINUED.sub(r"\\", _NO_CODE.sub("", line))
            found.append(_PLACEHOLDER.sub(unknown, code))
    return "\n".join(found) + "\n"


def _fenced(lines: list[str]) -> list[str]:
    """Keeps only the blocks of shell."""
    language, kept = None, []
    for line in lines:
        if fence := _FENCE.match(line):
            language = fence[1].lower() if language is None else None
        kept.append(line if language in _SHELLS and not fence else "")
    return kept
