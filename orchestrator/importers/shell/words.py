"""Expands a word: quotes, variables, arithmetic, and the few commands whose output is plain."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from orchestrator.importers.shell.arithmetic import calculate
from orchestrator.importers.shell.variables import UNSET, Unknown, Variables, is_known
from orchestrator.spec.diagnostics import Origin

MAX_SEQUENCE = 4096
EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_DOLLAR = "\ue002"  # stands for a $ that expands nothing, at which the parser would fail
_BREAK = "\0"  # parts the items of a quoted array
_LONGEST_TRIMMED = 1024
_IN_A_STRING = {'"': r"\"", r"\"": r"\\\""}
_PARSER = Parser(Language(tree_sitter_bash.language()))


class _Piece(NamedTuple):
    text: str
    is_split: bool = False


def parsed(text: str) -> Node:
    # The parser would split a word that is continued on the next line.
    text = re.sub(r"(?<=[^\s\\])\\\n(\S+)", r"\1\\\n", text)
    text = re.sub(r"(?<!\$)\$(?=[:/,.=\s])", _DOLLAR, text)
    return _PARSER.parse(text.encode(errors="replace")).root_node


def text_of(node: Node) -> str:
    return (node.text or b"").decode().replace(_DOLLAR, "$")


class Words:
    """`start` is where the text that was parsed begins."""

    def __init__(self, variables: Variables, start: Origin) -> None:
        self._variables, self._start = variables, start

    def origin(self, node: Node) -> Origin:
        return Origin(self._start.file, (self._start.line or 1) + node.start_point.row)

    def unknown(self, node: Node, why: str, variable: str = "") -> Unknown:
        return Unknown(" ".join(text_of(node).split())[:60], why, self.origin(node), variable)

    def text(self, *nodes: Node) -> str:
        pieces = (piece.text for node in nodes for piece in self._pieces(node))
        return "".join(pieces).replace(_BREAK, " ")

    def fields(self, *nodes: Node) -> list[str]:
        """Splits what was not quoted at its spaces, as for a command's arguments."""
        found: list[str] = []
        own = "".join(self._variables.values.get("IFS", {}).values())
        spaces = f"[{re.escape(own)}\0]+" if own and "\\" not in own else r"[\s\0]+"
        for node in nodes:
            if node.type != "word" and (listed := _in_braces(text_of(node))):
                found += listed
                continue
            is_open = False
            for text, is_split in self._pieces(node):
                for number, part in enumerate(re.split(spaces if is_split else _BREAK, text)):
                    is_open &= not number
                    if is_open:
                        found[-1] += part
                    elif is_open := bool(part or not is_split):
                        found.append(part)
        return found

    def quoted(self, node: Node, start: int = 0, end: int | None = None) -> str:
        """Reads part of a node as if it stood in double quotes, as a here-document does."""
        source, parts = node.text or b"", []
        for inner in _expansions_in(node):
            # The parser may count the spaces before an expansion as a part of it.
            begins = inner.end_byte - len((inner.text or b"").lstrip()) - node.start_byte
            parts.append(_unescaped(source[start:begins]))
            parts += [piece.text for piece in self._pieces(inner)]
            start = inner.end_byte - node.start_byte
        return "".join([*parts, _unescaped(source[start:end])])

    def input_from(self, redirect: Node) -> str:
        """Gives the text of a here-string or a here-document."""
        if redirect.type == "herestring_redirect":
            return self.text(*redirect.named_children)
        parts = {child.type: child for child in redirect.children}
        if not (body := parts.get("heredoc_body")):
            return ""
        if re.search(r"""['"\\]""", text_of(parts["heredoc_start"])):
            return " " * body.start_point.column + text_of(body)  # The parser skips this indent.
        # It also overlooks a variable that begins an indented line, but not within a string.
        escaped = re.sub(r'(?s)\\"|\\.|"', lambda x: _IN_A_STRING.get(x[0], x[0]), text_of(body))
        string = parsed(f'"{" " * body.start_point.column}{escaped}"')
        return Words(self._variables, self.origin(body)).quoted(string, 1, -1)

    def number(self, expression: str) -> int | None:
        def value_of(name: str) -> str:
            return (self._variables.get(name) or {}).get("0", "unset")

        return calculate(expression, value_of)

    def _marked(self, node: Node, why: str, variable: str = "") -> str:
        return self._variables.unknowns.mark(self.unknown(node, why, variable))

    def _pieces(self, node: Node) -> Iterator[_Piece]:
        match node.type:
            case "concatenation" | "command_name":
                yield from (piece for child in node.children for piece in self._pieces(child))
            case "string":
                text = self.quoted(node, 1, -1)
                is_a_list = re.fullmatch(r'"\$(@|\{@\}|\{.*\[@\].*\})"', text_of(node))
                yield from [_Piece(text)] if text or not is_a_list else []
            case "raw_string" | "ansi_c_string":
                yield _Piece(text_of(node).removeprefix("$")[1:-1])
            case "simple_expansion" | "expansion":
                yield from self._parameter(node)
            case "arithmetic_expansion":
                yield _Piece(self._calculated(node))
            case "command_substitution" | "process_substitution":
                yield _Piece(self._output(node), True)
            case "brace_expression":
                yield _Piece(self._marked(node, "is not followed"))
            case _:
                yield _Piece(re.sub(r"(?s)\\(.)", r"\1", text_of(node)))

    def _calculated(self, node: Node) -> str:
        expression = self.quoted(node, 3, -2)
        if (number := self.number(expression)) is not None:
            return str(number)
        values = (
            (name, self._variables.get(name)) for name in re.findall(r"[A-Za-z_]\w*", expression)
        )
        for name, items in values:
            if not items:
                return self._marked(node, f"needs {name}, which the script does not set", name)
            expression += items.get("0", "")
        cause = next(self._variables.unknowns.within(expression), None)
        return self._variables.unknowns.mark(cause or self.unknown(node, "is no plain arithmetic"))

    def _output(self, node: Node) -> str:
        inner = node.named_children
        if re.match(r"\$\(\s*cat\s*<<", text_of(node)) and len(inner) == 1:
            return "".join(map(self.input_from, inner[0].children_by_field_name("redirect")))
        is_simple = len(inner) == 1 and inner[0].type == "command"
        match self.fields(*inner[0].named_children) if is_simple else []:
            case ["echo", *words] if not any(word.startswith("-e") for word in words):
                return " ".join(words)
            case ["basename", path] if is_known(path):
                return posixpath.basename(path.rstrip("/"))
            case ["seq", *words] if found := _seq(words):
                return found
        return self._marked(node, "is a command's output")

    def _parameter(self, node: Node) -> Iterator[_Piece]:
        """Reads $NAME or ${NAME}, with an index and an operator if it has them."""
        parts = [part for part in node.children if part.type not in ("$", "${", "}")]
        prefix = text_of(parts.pop(0)) if parts[1:] and parts[0].type in ("#", "!") else ""
        name, values = self._looked_up(parts[0], prefix) if parts else ("", None)
        operator, operand = text_of(parts[1]) if parts[1:] else "", parts[2:]
        is_set = values is not None and (any(values) or not operator.startswith(":"))
        if operator in ("+", ":+") or (operator in ("-", ":-", "=", ":=") and not is_set):
            if "+" not in operator and values is None:
                self._variables.defaults.setdefault(name, self.text(*operand))
            if "=" in operator:
                self._variables.set(name, {"0": self.text(*operand)}, self.origin(node))
            for part in operand if is_set or "+" not in operator else ():
                yield from self._operand(part)
        elif values is None:
            is_inner = name in ("!", "?", "$", "")
            why = "is known only while it runs" if is_inner else UNSET
            unknown = Unknown(f"${name}", why, self.origin(node), "" if is_inner else name)
            yield _Piece(self._variables.unknowns.mark(unknown))
        elif (changed := self._changed(values, operator, operand)) is None:
            yield _Piece(self._marked(node, "is not followed"))
        elif changed:
            yield _Piece((" " if "[*]" in text_of(node) else _BREAK).join(changed), True)

    def _operand(self, node: Node) -> Iterator[_Piece]:
        """The parser loses the spaces between the words of a default."""
        end = node.start_byte
        for part in node.children if node.type == "concatenation" else [node]:
            yield _Piece(" " * (part.start_byte > end), True)
            yield from (
                _Piece(x.text, x.is_split or part.type == "word") for x in self._pieces(part)
            )
            end = part.end_byte

    def _looked_up(self, target: Node, prefix: str) -> tuple[str, list[str] | None]:
        index = target.child_by_field_name("index")
        name = text_of(target.children[0] if index else target)
        key = self.index(index) if index else "@" if name in ("@", "*") else "0"
        if (items := self._variables.get(name)) is None:
            return name, None
        if key in ("@", "*"):
            if prefix and not is_known(*items.values()) and len(items) == 1:
                return name, list(items.values())  # An unknown list has an unknown length.
            return name, {"#": [str(len(items))], "!": list(items)}.get(prefix, [*items.values()])
        if not is_known(key) or key not in items:
            # An item of an unknown list, or at an unknown place, is unknown for that reason.
            causes = [text for text in (key, *items.values()) if not is_known(text)]
            return name, causes[:1] or None
        if prefix == "!":
            named = self._variables.get(items[key])
            return items[key], [named["0"]] if named and "0" in named else None
        return name, [str(len(items[key])) if prefix and is_known(items[key]) else items[key]]

    def index(self, node: Node) -> str:
        number = self.number(text := self.text(node))
        return text if number is None else str(number)

    def _changed(
        self, values: list[str], operator: str, operand: Sequence[Node]
    ) -> list[str] | None:
        if not operator or operator[-1] in "-=?" or not is_known(*values):
            return values
        if operator in (",,", "^^"):
            return [value.lower() if operator == ",," else value.upper() for value in values]
        if operator in ("/", "//") and operand:
            old, new = self.text(operand[0]), self.text(*operand[2:])
            is_plain = old and not re.search(r"[*?\[$]", old) and len(new) < _LONGEST_TRIMMED
            count = 1 if operator == "/" else -1
            return [value.replace(old, new, count) for value in values] if is_plain else None
        if operator in ("#", "##", "%", "%%") and len("".join(values)) < _LONGEST_TRIMMED:
            pattern = self.text(*operand)
            return None if "$" in pattern else [_trimmed(x, operator, pattern) for x in values]
        return None


def _expansions_in(node: Node) -> Iterator[Node]:
    for child in node.children:
        yield from [child] if child.type in EXPANSIONS else _expansions_in(child)


def _unescaped(source: bytes) -> str:
    return re.sub(r'\\\n|\\([\\"$`])', r"\1", source.decode().replace(_DOLLAR, "$"))


def _trimmed(text: str, operator: str, pattern: str) -> str:
    lengths = range(len(text), -1, -1) if operator[1:] else range(len(text) + 1)
    if "#" in operator:
        return next((text[n:] for n in lengths if fnmatchcase(text[:n], pattern)), text)
    cuts = (len(text) - length for length in lengths)
    return next((text[:n] for n in cuts if fnmatchcase(text[n:], pattern)), text)


def _in_braces(word: str) -> list[str]:
    """Expands gpu{0..3} or {a,b}, in a word that has nothing else to expand."""
    if not (found := re.fullmatch(r"([\w./:=-]*)\{([\w.,/:-]+)\}([\w./:-]*)", word)):
        return []
    if bounds := re.fullmatch(r"(\d{1,9})\.\.(\d{1,9})(?:\.\.(\d{1,9}))?", found[2], re.ASCII):
        first, last, step = map(int, bounds.groups("1"))
        items = _sequence(first, step if first <= last else -step, last) or []
    else:
        items = found[2].split(",") if "," in found[2] else []
    return [f"{found[1]}{item}{found[3]}" for item in items]


def _seq(words: list[str]) -> str | None:
    found = re.fullmatch(r"(?:-s ?(.) )?((?:-?\d{1,9} ){1,3})", " ".join(words) + " ", re.ASCII)
    if not found:
        return None
    *start, last = map(int, found[2].split())
    first, step = [*start, 1, 1][:2]
    items = _sequence(first, step, last)
    return None if items is None else (found[1] or " ").join(items) or " "


def _sequence(first: int, step: int, last: int) -> list[str] | None:
    numbers = range(first, last + (1 if step >= 0 else -1), step or 1)
    return None if numbers[MAX_SEQUENCE:] else list(map(str, numbers))
