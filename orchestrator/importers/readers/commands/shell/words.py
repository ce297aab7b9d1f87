"""Expands a script's words: quotes, variables, arithmetic, braces and simple `$(commands)`."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from orchestrator.importers.readers.commands.shell.arithmetic import calculate
from orchestrator.importers.readers.commands.shell.variables import (
    UNSET,
    Unknown,
    Variables,
    is_known,
)
from orchestrator.spec.diagnostics import Origin

_MAX_SEQUENCE_LENGTH = 4096
_MAX_EDITED_LENGTH = 1024  # Longer values are not trimmed or substituted, which would be slow.
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_LITERAL_DOLLAR = "\ue002"  # This stands for a $ that expands nothing, at which the parser fails.
_ITEM_BREAK = "\0"  # This parts the items of an array, which stay separate words even in quotes.
_ESCAPED_IN_STRING = {'"': r"\"", r"\"": r"\\\""}
_PARSER = Parser(Language(tree_sitter_bash.language()))


class _Piece(NamedTuple):
    """A part of a word after expansion."""

    text: str
    is_split: bool = False  # The piece was not quoted, so the shell splits it at spaces.


def parse_script(text: str) -> Node:
    """Return the root of a script's syntax tree."""
    # The parser would split a word that is continued on the next line, so the word is joined.
    text = re.sub(r"(?<=[^\s\\])\\\n(\S+)", r"\1\\\n", text)
    text = re.sub(r"(?<!\$)\$(?=[:/,.=\s])", _LITERAL_DOLLAR, text)
    return _PARSER.parse(text.encode(errors="replace")).root_node


def source_of(node: Node) -> str:
    """Return a node's text as the script has it, with nothing expanded."""
    return (node.text or b"").decode().replace(_LITERAL_DOLLAR, "$")


class Expander:
    """Expands the words of one parsed text. `start` is the place where that text begins."""

    def __init__(self, variables: Variables, start: Origin) -> None:
        self.variables = variables
        self._start = start

    def origin(self, node: Node) -> Origin:
        return Origin(self._start.file, (self._start.line or 1) + node.start_point.row)

    def unknown(self, node: Node, why: str, variable: str = "") -> Unknown:
        """Return the record that a node's value cannot be known without running the script."""
        return Unknown(" ".join(source_of(node).split())[:60], why, self.origin(node), variable)

    def text(self, *nodes: Node) -> str:
        """Expand the nodes to one text, with no splitting, as for the value of an assignment."""
        pieces = (piece.text for node in nodes for piece in self._pieces(node))
        return "".join(pieces).replace(_ITEM_BREAK, " ")

    def words(self, *nodes: Node) -> list[str]:
        """Expand the nodes as a command's arguments, splitting what is not quoted into words."""
        words: list[str] = []
        ifs = "".join(self.variables.values.get("IFS", {}).values())
        separators = f"[{re.escape(ifs)}\0]+" if ifs and "\\" not in ifs else r"[\s\0]+"
        for node in nodes:
            from_braces = _expand_braces(source_of(node)) if node.type != "word" else []
            words += from_braces or self._split(node, separators)
        return words

    def _split(self, node: Node, separators: str) -> list[str]:
        """Join a node's pieces into words. An empty piece makes a word only if it was quoted."""
        words: list[str] = []
        is_in_word = False
        for text, is_split in self._pieces(node):
            for index, part in enumerate(re.split(separators if is_split else _ITEM_BREAK, text)):
                if is_in_word and index == 0:
                    words[-1] += part
                    continue
                is_in_word = bool(part) or not is_split
                if is_in_word:
                    words.append(part)
        return words

    def quoted_text(self, node: Node, start: int = 0, end: int | None = None) -> str:
        """Expand a node's bytes from `start` to `end` as if they stood in double quotes."""
        source = node.text or b""
        parts = []
        for expansion in _expansions_in(node):
            # The parser may count the spaces before an expansion as a part of the expansion.
            length = len((expansion.text or b"").lstrip())
            parts.append(_unescape(source[start : expansion.end_byte - length - node.start_byte]))
            parts += [piece.text for piece in self._pieces(expansion)]
            start = expansion.end_byte - node.start_byte
        return "".join([*parts, _unescape(source[start:end])])

    def stdin_from(self, redirect: Node) -> str:
        """Return the text of a here-string or a here-document, or "" for another redirection."""
        if redirect.type == "herestring_redirect":
            return self.text(*redirect.named_children)
        parts = {child.type: child for child in redirect.children}
        body = parts.get("heredoc_body")
        if not body:
            return ""
        indent = " " * body.start_point.column  # The parser skips the first line's indent.
        if re.search(r"""['"\\]""", source_of(parts["heredoc_start"])):
            return indent + source_of(body)  # A quoted delimiter turns expansion off.
        # In a here-document the parser overlooks a variable that begins an indented line. It does
        # not in a string, so the body is parsed again as one.
        escaped = re.sub(
            r'(?s)\\"|\\.|"',
            lambda match: _ESCAPED_IN_STRING.get(match[0], match[0]),
            source_of(body),
        )
        string = parse_script(f'"{indent}{escaped}"')
        return Expander(self.variables, self.origin(body)).quoted_text(string, 1, -1)

    def number(self, expression: str) -> int | None:
        """Return the value of an arithmetic expression, or None if it cannot be worked out."""

        def value_of(name: str) -> str:
            return (self.variables.get(name) or {}).get("0", "unset")

        return calculate(expression, value_of)

    def array_index(self, node: Node) -> str:
        """Expand an array's subscript: to a number if it is arithmetic, and else to its text."""
        text = self.text(node)
        number = self.number(text)
        return text if number is None else str(number)

    def _mark_unknown(self, node: Node, why: str, variable: str = "") -> str:
        return self.variables.unknowns.mark(self.unknown(node, why, variable))

    def _pieces(self, node: Node) -> Iterator[_Piece]:
        match node.type:
            case "concatenation" | "command_name":
                for child in node.children:
                    yield from self._pieces(child)
            case "string":
                text = self.quoted_text(node, 1, -1)
                # "$@" makes no word if the list is empty, whereas "" makes an empty word.
                if text or not re.fullmatch(r'"\$(@|\{@\}|\{.*\[@\].*\})"', source_of(node)):
                    yield _Piece(text)
            case "raw_string" | "ansi_c_string":
                yield _Piece(source_of(node).removeprefix("$")[1:-1])
            case "simple_expansion" | "expansion":
                yield from self._expand_parameter(node)
            case "arithmetic_expansion":
                yield _Piece(self._expand_arithmetic(node))
            case "command_substitution" | "process_substitution":
                yield _Piece(self._command_output(node), is_split=True)
            case "brace_expression":
                yield _Piece(self._mark_unknown(node, "is an expansion that orch cannot evaluate"))
            case _:
                yield _Piece(re.sub(r"(?s)\\(.)", r"\1", source_of(node)))

    def _expand_arithmetic(self, node: Node) -> str:
        """Return the value of a shell's `$((...))`, or a token that says why it is unresolved."""
        expression = self.quoted_text(node, 3, -2)
        number = self.number(expression)
        if number is not None:
            return str(number)
        inputs = expression
        for name in re.findall(r"[A-Za-z_]\w*", expression):
            items = self.variables.get(name)
            if not items:
                return self._mark_unknown(
                    node, f"needs {name}, which the script does not set", name
                )
            inputs += items.get("0", "")
        unknowns = self.variables.unknowns
        cause = next(unknowns.within(inputs), None)
        return unknowns.mark(cause or self.unknown(node, "is not plain arithmetic"))

    def _command_output(self, node: Node) -> str:
        """Return what `$(...)` prints for cat, echo, basename or seq, or an "unresolved" token."""
        inner = node.named_children
        if len(inner) == 1 and re.match(r"\$\(\s*cat\s*<<", source_of(node)):
            return "".join(map(self.stdin_from, inner[0].children_by_field_name("redirect")))
        is_one_command = len(inner) == 1 and inner[0].type == "command"
        command = self.words(*inner[0].named_children) if is_one_command else []
        match command:
            case ["echo", *words] if not any(word.startswith("-e") for word in words):
                return " ".join(words)
            case ["basename", path] if is_known(path):
                return posixpath.basename(path.rstrip("/"))
            case ["seq", *words]:
                if output := _seq_output(words):
                    return output
        return self._mark_unknown(node, "is a command's output")

    def _expand_parameter(self, node: Node) -> Iterator[_Piece]:
        """Expand $NAME or ${NAME}, with its subscript and its operator if it has them."""
        parts = [part for part in node.children if part.type not in ("$", "${", "}")]
        prefix = source_of(parts.pop(0)) if len(parts) > 1 and parts[0].type in ("#", "!") else ""
        name, values = self._look_up(parts[0], prefix) if parts else ("", None)
        operator = source_of(parts[1]) if len(parts) > 1 else ""
        operand = parts[2:]
        # With a colon in the operator, an empty variable counts as unset.
        is_set = values is not None and (any(values) or not operator.startswith(":"))
        if operator in ("+", ":+"):
            if is_set:
                yield from self._operand_pieces(operand)
        elif operator in ("-", ":-", "=", ":=") and not is_set:
            if values is None:
                self.variables.defaults_used.setdefault(name, self.text(*operand))
            if "=" in operator:
                self.variables.set(name, {"0": self.text(*operand)}, self.origin(node))
            yield from self._operand_pieces(operand)
        elif values is None:
            yield _Piece(self._mark_unset(name, node))
        else:
            edited = self._apply_operator(values, operator, operand)
            if edited is None:
                yield _Piece(self._mark_unknown(node, "is an expansion that orch cannot evaluate"))
            elif edited:
                separator = " " if "[*]" in source_of(node) else _ITEM_BREAK
                yield _Piece(separator.join(edited), is_split=True)

    def _mark_unset(self, name: str, node: Node) -> str:
        if name in ("!", "?", "$", ""):
            unknown = Unknown(f"${name}", "is known only when the script runs", self.origin(node))
        else:
            unknown = Unknown(f"${name}", UNSET, self.origin(node), name)
        return self.variables.unknowns.mark(unknown)

    def _operand_pieces(self, operand: Sequence[Node]) -> Iterator[_Piece]:
        """Expand the `word` of ${NAME:-word}, and restore the spaces that the parser drops."""
        for node in operand:
            previous_end = node.start_byte
            for part in node.children if node.type == "concatenation" else [node]:
                if part.start_byte > previous_end:
                    yield _Piece(" ", is_split=True)
                for piece in self._pieces(part):
                    yield _Piece(piece.text, piece.is_split or part.type == "word")
                previous_end = part.end_byte

    def _look_up(self, target: Node, prefix: str) -> tuple[str, list[str] | None]:
        """Return a variable's name and its selected values, which are None if it is unset.

        `prefix` is "#" to ask for a length, or "!" for an array's indexes or an indirect variable.
        """
        subscript = target.child_by_field_name("index")
        name = source_of(target.children[0] if subscript else target)
        index = "@" if name in ("@", "*") else "0"
        if subscript:
            index = self.array_index(subscript)
        items = self.variables.get(name)
        if items is None:
            return name, None
        if index in ("@", "*"):
            # An unknown may be a whole list, so its length and its indexes are unknown too.
            if not prefix or (len(items) == 1 and not is_known(*items.values())):
                return name, list(items.values())
            return name, [str(len(items))] if prefix == "#" else list(items)
        if not is_known(index) or index not in items:
            # An item of an unknown list, or at an unknown index, is unknown for the same reason.
            causes = [text for text in (index, *items.values()) if not is_known(text)]
            return name, causes[:1] or None
        value = items[index]
        if prefix == "!":
            indirect = self.variables.get(value) or {}
            return value, [indirect["0"]] if "0" in indirect else None
        return name, [str(len(value)) if prefix == "#" and is_known(value) else value]

    def _apply_operator(
        self, values: list[str], operator: str, operand: Sequence[Node]
    ) -> list[str] | None:
        """Change the case of, substitute in or trim a set variable. Return None if unsupported."""
        if not operator or operator[-1] in "-=?" or not is_known(*values):
            return values
        if operator in (",,", "^^"):
            return [value.lower() if operator == ",," else value.upper() for value in values]
        if operator in ("/", "//") and operand:
            old, new = self.text(operand[0]), self.text(*operand[2:])
            is_literal = old and not re.search(r"[*?\[$]", old) and len(new) < _MAX_EDITED_LENGTH
            count = 1 if operator == "/" else -1
            return [value.replace(old, new, count) for value in values] if is_literal else None
        if operator in ("#", "##", "%", "%%") and len("".join(values)) < _MAX_EDITED_LENGTH:
            pattern = self.text(*operand)
            return None if "$" in pattern else [_trim(value, operator, pattern) for value in values]
        return None


def _expansions_in(node: Node) -> Iterator[Node]:
    """Yield the outermost expansions below a node, in order."""
    for child in node.children:
        if child.type in _EXPANSIONS:
            yield child
        else:
            yield from _expansions_in(child)


def _unescape(source: bytes) -> str:
    """Remove the backslashes that escape something within double quotes."""
    return re.sub(r'\\\n|\\([\\"$`])', r"\1", source.decode().replace(_LITERAL_DOLLAR, "$"))


def _trim(text: str, operator: str, pattern: str) -> str:
    """Remove the start (#) or end (%) that matches a pattern. A doubled operator is greedy."""
    lengths = range(len(text) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        if "#" in operator and fnmatchcase(text[:length], pattern):
            return text[length:]
        if "%" in operator and fnmatchcase(text[len(text) - length :], pattern):
            return text[: len(text) - length]
    return text


def _expand_braces(word: str) -> list[str]:
    """Expand gpu{0..3} or {a,b}. Return [] if the word has no such part, or has more to expand."""
    match = re.fullmatch(r"([\w./:=-]*)\{([\w.,/:-]+)\}([\w./:-]*)", word)
    if not match:
        return []
    before, inside, after = match.groups()
    if bounds := re.fullmatch(r"(\d{1,9})\.\.(\d{1,9})(?:\.\.(\d{1,9}))?", inside, re.ASCII):
        first, last, step = map(int, bounds.groups("1"))
        items = _number_range(first, step if first <= last else -step, last) or []
    else:
        items = inside.split(",") if "," in inside else []
    return [f"{before}{item}{after}" for item in items]


def _seq_output(arguments: list[str]) -> str | None:
    """Return what `seq` prints, or None if it has other arguments than -s and whole numbers."""
    text = " ".join(arguments) + " "
    match = re.fullmatch(r"(?:-s ?(.) )?((?:-?\d{1,9} ){1,3})", text, re.ASCII)
    if not match:
        return None
    *leading, last = map(int, match[2].split())
    first, step = [*leading, 1, 1][:2]
    numbers = _number_range(first, step, last)
    if numbers is None:
        return None
    return (match[1] or " ").join(numbers) if numbers else " "


def _number_range(first: int, step: int, last: int) -> list[str] | None:
    """Return the numbers from `first` to `last` inclusive, or None if there are too many."""
    numbers = range(first, last + (1 if step >= 0 else -1), step or 1)
    return None if len(numbers) > _MAX_SEQUENCE_LENGTH else list(map(str, numbers))
