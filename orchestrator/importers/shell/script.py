"""Walks a script's statements, and lists the commands that it would start."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tree_sitter import Node

from orchestrator.importers.shell.builtins import assign, calculate_into, declare, follow_builtin
from orchestrator.importers.shell.conditions import Truth, decide, negated
from orchestrator.importers.shell.flow import Branch, Flow, Jump
from orchestrator.importers.shell.variables import Items, Unknown, Unknowns, Variables, as_array
from orchestrator.importers.shell.words import Words, parsed, text_of
from orchestrator.spec.diagnostics import InputError, Origin

MAX_STEPS = 100_000
_VALUES_IN_A_STEP = 128  # A step counts for more where there are many variables to copy.

_FLOWS = {f"{kind}_statement" for kind in ("if", "case", "for", "c_style_for", "while")}
# These commands ask something. Any other is taken to succeed, as in `cd x && launch`.
_QUESTION = re.compile(r"(?:^|[|&!]\s*)(\[|\(\(|(test|[ep]?grep|command|which|type|curl|nc)\b)")


@dataclass(frozen=True)
class Command:
    words: list[str]
    origins: list[Origin]  # of each word
    env: dict[str, str]  # what is exported
    inline: dict[str, str]  # what is set for it alone
    stdin: str
    stdout: str  # a file, or "|" for a here-document that is piped on
    appends: bool
    comment: str  # the last one before it
    open_loop: Unknown | None  # around it, whose rounds cannot be counted


@dataclass
class Walk:
    """What a script shares with those that it passes to other shells."""

    unknowns: Unknowns = field(default_factory=Unknowns)
    unreadable: list[tuple[Origin, str]] = field(default_factory=list)
    steps: int = 0


class Script:
    def __init__(self, walk: Walk, variables: Variables) -> None:
        self._walk, self._variables, self._flow = walk, variables, Flow(variables, self._all)
        self._functions: dict[str, tuple[Node, Words]] = {}
        self._shadowed: list[dict[str, Items | None]] = []  # by the locals of each open call
        self._words, self._comment = Words(variables, Origin("")), ""
        self.commands: list[Command] = []

    def follow(self, text: str, start: Origin) -> Truth:
        with self._reading(Words(self._variables, start)), contextlib.suppress(Jump):
            return self._all(parsed(text).named_children)
        return None

    @contextlib.contextmanager
    def _reading(self, words: Words) -> Iterator[None]:
        outer, self._words = self._words, words
        try:
            yield
        finally:
            self._words = outer

    def _all(self, nodes: Sequence[Node]) -> Truth:
        truth = None
        for node in (node for node in nodes if node.is_named):
            truth = self._run(node)
        return truth

    def _run(self, node: Node, redirects: Sequence[Node] = ()) -> Truth:
        """`redirects` stand after the statement, and belong to its last command."""
        self._walk.steps += 1 + self._variables.size // _VALUES_IN_A_STEP
        if self._walk.steps > MAX_STEPS:
            message, remedy = f"passes the limit of {MAX_STEPS} steps", "Import only its launches."
            raise InputError.of("input-too-large", message, remedy, self._words.origin(node))
        if node.type == "ERROR" or (node.type == "command" and node.has_error):
            self._walk.unreadable.append((self._words.origin(node), text_of(node)))
        if node.type == "command":
            return self._command(node, redirects)
        if node.type in ("list", "pipeline"):
            return self._chain(node, redirects)
        if node.type in _FLOWS:
            getattr(self._flow, node.type)(node, self._words)
            return None
        handler = getattr(self, f"_on_{node.type}", None)
        return handler(node) if handler else self._all(node.named_children)

    def _chain(self, node: Node, redirects: Sequence[Node]) -> Truth:
        *earlier, last = node.named_children
        truth = self._all(earlier)
        if node.type == "pipeline":
            self._run(last, redirects)
            return None
        is_or, first = any(child.type == "||" for child in node.children), text_of(earlier[0])
        if truth is not None:
            return truth if truth == is_or else self._run(last, redirects)
        if _QUESTION.search(first) or first.split()[0] in self._functions:
            maybe = Branch(None, earlier[0], lambda: self._run(last, redirects))
            self._flow.choose([maybe], self._words)
        elif not is_or:
            return self._run(last, redirects)
        return None

    def _command(self, node: Node, redirects: Sequence[Node]) -> Truth:
        words = self._words
        redirects = [*node.children_by_field_name("redirect"), *redirects]
        redirects += [x for each in redirects for x in each.children_by_field_name("redirect")]
        targets = [each.children_by_field_name("destination") for each in redirects]
        arguments = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        arguments += [word for each in targets for word in each[1:]]  # They follow the file's name.
        pairs = [(text, words.origin(each)) for each in arguments for text in words.fields(each)]
        self._walk.steps += len(pairs) // 16
        assigned = (each for each in node.children if each.type == "variable_assignment")
        signs = {part.type for each in redirects for part in each.children}
        command = Command(
            words=[text for text, _ in pairs],
            origins=[origin for _, origin in pairs],
            env=self._variables.environment,
            inline={text_of(x.children[0]): words.text(*x.children[2:]) for x in assigned},
            stdin="".join(map(words.input_from, redirects)),
            stdout=next((words.text(x[0]) for x in targets if x), "|" * ("pipeline" in signs)),
            appends=">>" in signs,
            comment=self._comment,
            open_loop=self._flow.open_loop,
        )
        return self._start(command, node) if pairs else None

    def _start(self, command: Command, node: Node) -> Truth:
        name, *arguments = command.words
        if name in self._functions:
            return self._call(name, arguments, command.inline)
        # A script that gives up for certain only complains of a missing argument, so it goes on.
        gives_up = name == "exit" or (name == "return" and arguments not in ([], ["0"]))
        if gives_up and self._flow.open_branches:
            raise Jump("exit")
        if name in ("break", "continue", "return"):
            raise Jump(name)
        if name in ("eval", "test"):
            text = " ".join(arguments) if name == "eval" else f"[ {text_of(node)[4:]} ]"
            return self.follow(text, command.origins[0])
        doubt = self._words.unknown(node, "gives what only running it would tell")
        separator = command.inline.get("IFS")
        if not follow_builtin(self._variables, command.words, command.stdin, separator, doubt):
            self.commands.append(command)
        if name == "exec" and arguments:
            raise Jump("exit")
        return {"true": True, ":": True, "false": False, "getopts": False}.get(name)

    def _call(self, name: str, arguments: list[str], inline: Mapping[str, str]) -> Truth:
        variables, (body, words) = self._variables, self._functions.pop(name)  # No recursion.
        exported, truth = set(variables.exported), None
        self._shadowed.append({each: variables.values.get(each) for each in ("@", *inline)})
        variables.values |= {"@": as_array(arguments, 1)} | {k: {"0": v} for k, v in inline.items()}
        variables.exported |= set(inline)
        try:
            with self._reading(words), self._flow.catching("return"):
                truth = self._run(body)
        finally:
            self._functions[name] = body, words
            variables.exported -= set(inline) - exported
            for each, items in self._shadowed.pop().items():
                variables.values.pop(each, None)
                variables.values |= {} if items is None else {each: items}
        return None if "return" in text_of(body) else truth

    # ---- Each of these follows the statement of that name in the parser's grammar.

    def _on_comment(self, node: Node) -> None:
        self._comment = text_of(node)

    def _on_redirected_statement(self, node: Node) -> Truth:
        body, redirects = node.children[0], node.children_by_field_name("redirect")
        truth = self._run(body, redirects)
        # What follows the start of a here-document on its line is parsed as a part of it.
        parts = (part for each in redirects for part in each.named_children)
        self._all([part for part in parts if part.type in ("pipeline", "command", "list")])
        return truth

    def _on_variable_assignment(self, node: Node) -> None:
        assign(self._variables, self._words, node)

    def _on_declaration_command(self, node: Node) -> None:
        declare(self._variables, self._words, node, self._shadowed[-1] if self._shadowed else {})

    def _on_unset_command(self, node: Node) -> None:
        for name in set(self._words.fields(*node.named_children)) - {"@"}:
            self._variables.values.pop(name, None)
            self._variables.exported.discard(name)

    def _on_function_definition(self, node: Node) -> None:
        name, body = (node.child_by_field_name(part) for part in ("name", "body"))
        if name and body:
            self._functions[text_of(name)] = body, self._words

    def _on_subshell(self, node: Node) -> None:
        values, exported = dict(self._variables.values), set(self._variables.exported)
        with contextlib.suppress(Jump):
            self._all(node.named_children)
        self._variables.values, self._variables.exported = values, exported

    def _on_compound_statement(self, node: Node) -> Truth:
        if node.children[0].type == "((":
            return calculate_into(self._variables, self._words, node.named_children)
        return self._all(node.named_children)

    def _on_test_command(self, node: Node) -> Truth:
        if node.children[0].type == "((":
            return self._on_compound_statement(node)
        return decide(node, self._words, self._variables)

    def _on_negated_command(self, node: Node) -> Truth:
        return negated(self._all(node.named_children))
