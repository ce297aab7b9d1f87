"""Evaluates the shell's arithmetic on whole numbers, which Python can parse after a few changes."""

import ast
import contextlib
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

_MAX_EXPRESSION_LENGTH = 500

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod,
    ast.Div: lambda a, b: int(a / b), ast.USub: operator.neg, ast.Not: operator.not_,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.And: all, ast.Or: any,
}  # fmt: skip
_LOGIC_IN_PYTHON = {"&&": " and ", "||": " or ", "!": " not "}
_NOT_ARITHMETIC = (SyntaxError, ValueError, KeyError, ArithmeticError)


def calculate(text: str, value_of: Callable[[str], str]) -> int | None:
    """Return the value of a shell's arithmetic expression, or None if it cannot be worked out.

    `value_of` returns the text of a variable that the expression names.
    """
    python = re.sub(r"[A-Za-z_]\w*", lambda name: f"({value_of(name[0])})", text).strip()
    python = re.sub(r"^([^?]+)\?([^:]+):(.+)$", r"(\2) if (\1) else (\3)", python)
    python = re.sub(r"&&|\|\||!(?!=)", lambda match: _LOGIC_IN_PYTHON[match[0]], python)
    if len(python) <= _MAX_EXPRESSION_LENGTH:
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(*_NOT_ARITHMETIC):
            return _evaluate(ast.parse(python.strip(), mode="eval").body)
    return None


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)) if abs(number) < 1 << 63:
            return number
        case ast.UnaryOp(op, operand):
            return int(_OPERATORS[type(op)](_evaluate(operand)))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return int(_OPERATORS[type(op)](_evaluate(left), _evaluate(right)))
        case ast.BoolOp(op, values):
            return int(_OPERATORS[type(op)](map(_evaluate, values)))
        case ast.IfExp(test, then, otherwise):
            return _evaluate(then if _evaluate(test) else otherwise)
    raise ValueError
