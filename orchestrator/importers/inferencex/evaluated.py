"""Reads the flags and formulas that InferenceX's scripts evaluate, without running them."""

import ast
import re
from typing import Any

from orchestrator.importers.inferencex.scripts import DEEPSEEK_V4
from orchestrator.importers.source import as_written, shell_words
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.schema.values import parse_count

# The formulas are evaluated before the script derives anything, so decode's is still its default.
_NAMES = {
    "MORI_MAX_DISPATCH_TOKENS_PREFILL": "dispatch_tokens",
    "MORI_MAX_DISPATCH_TOKENS_DECODE": "512",
    "PREFILL_TP_SIZE": "gpus",
    "DECODE_TP_SIZE": "decode.gpus",
    "DECODE_MTP_SIZE": "decode.mtp",
    "xP": "workers",
    "yD": "decode.workers",
}
# DeepSeek-V4's dispatch tokens are set apart from these two.
_V4_NAMES = {"MORI_MAX_DISPATCH_TOKENS_PREFILL": "8192", "MORI_MAX_DISPATCH_TOKENS_DECODE": "64"}
_ARITHMETIC = (
    ast.Expression, ast.BinOp, ast.Name, ast.Constant, ast.Load,
    ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod,
)  # fmt: skip


def read_flags(text: str, origin: Origin) -> dict[str, Any]:
    if expansion := re.search(r"[$`]\S*", text):
        message = f"has {expansion[0]}, which only a shell could expand"
        raise InputError.of("bad-value", message, "Write the value itself.", origin)
    # The scripts put the text in double quotes first, which takes off one level of escapes.
    words = shell_words(re.sub(r'\\(["\\])', r"\1", text), origin)
    values: dict[str, list[Any]] = {}
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            current = values[name] = [as_written(value)] if equals else []
        elif re.match("-[A-Za-z]", word):
            raise InputError.of("bad-value", f"{word} is a short flag", "Spell it out.", origin)
        elif values:
            current.append(as_written(word))
        else:
            raise InputError.of("bad-value", f'"{word}" follows no flag', "Remove it.", origin)
    return {name: given[0] if len(given) == 1 else given or True for name, given in values.items()}


def read_formula(text: str, model: str, origin: Origin) -> object:
    """Its scripts hand this to Python's eval. Here it is parsed, and only arithmetic passes."""
    if (number := parse_count(text)) is not None:
        return number
    try:
        nodes = list(ast.walk(tree := ast.parse(text.strip()[:500], mode="eval")))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        nodes = []
    is_arithmetic = len(text) <= 500 and all(isinstance(node, _ARITHMETIC) for node in nodes)
    numbers = all(type(n.value) in (int, float) for n in nodes if isinstance(n, ast.Constant))
    if not (nodes and is_arithmetic and numbers):
        remedy = "Only numbers, names and + - * / // % can be imported."
        raise InputError.of("bad-value", f'"{text[:60]}" is not arithmetic', remedy, origin)
    names = _NAMES | (_V4_NAMES if model == DEEPSEEK_V4 else {})
    for node in (node for node in nodes if isinstance(node, ast.Name)):
        if node.id not in names:
            remedy = suggest(node.id, names)
            raise InputError.of(
                "bad-value", f"{node.id} is not a name that orch knows", remedy, origin
            )
        node.id = names[node.id]
    is_whole = not any(
        isinstance(n, ast.Div) or isinstance(getattr(n, "value", 0), float) for n in nodes
    )
    return ast.unparse(tree) if is_whole else f"floor({ast.unparse(tree)})"
