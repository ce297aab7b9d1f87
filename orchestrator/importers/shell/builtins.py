"""The statements that set variables."""

import re
from collections.abc import MutableMapping, Sequence

from tree_sitter import Node

from orchestrator.importers.shell.variables import Items, Unknown, Variables, as_array
from orchestrator.importers.shell.words import Words, text_of
from orchestrator.spec.schema.values import parse_count

_EXPORTING_ALL = re.compile(r"([-+])(\w*a|o allexport)")
_ASSIGNING = re.compile(r"(\w+)\s*([-+*/]?)=(?!=)(.+)")


def assign(variables: Variables, words: Words, node: Node) -> None:
    target, operator, *value = node.children
    index = target.child_by_field_name("index")
    name = text_of(target.children[0] if index else target)
    old, adds = variables.values.get(name, {}), operator.type == "+="
    if value and value[0].type == "array":
        texts = words.fields(*(x for x in value[0].named_children if x.type != "comment"))
        keyed = [found for text in texts if (found := re.fullmatch(r"\[(.+?)\]=(.*)", text))]
        new = {x[1]: x[2] for x in keyed} or as_array(texts, len(old) if adds else 0)
        variables.set(name, {**old, **new} if adds else new, words.origin(node), extends=adds)
    else:
        key = words.index(index) if index else "0"
        text = (old.get(key, "") if adds else "") + words.text(*value)
        extends = adds or (bool(old.get(key)) and text.startswith(f"{old[key]} "))
        variables.set(name, {**old, key: text}, words.origin(node), extends=extends)


def declare(
    variables: Variables, words: Words, node: Node, shadowed: MutableMapping[str, Items | None]
) -> None:
    """Follows export, local, declare or readonly. `shadowed` keeps what a local hides."""
    keyword, *parts = node.children
    options = "".join(text for text in map(text_of, parts) if text.startswith("-"))
    exports = keyword.type == "export" or "x" in options
    is_local = keyword.type in ("local", "declare", "typeset") and "g" not in options
    for part in (part for part in parts if not text_of(part).startswith("-")):
        is_plain = part.type == "variable_assignment"
        for text in [text_of(part.children[0])] if is_plain else words.fields(part):
            name, equals, value = text.partition("=")
            if is_local:
                shadowed.setdefault(name, variables.values.get(name))
            if is_plain:
                assign(variables, words, part)
            elif equals or keyword.type == "local":
                variables.set(name, {"0": value}, words.origin(part))
            variables.exported |= {name} if exports else set()


def follow_builtin(
    variables: Variables, command: Sequence[str], text: str, separator: str | None, doubt: Unknown
) -> bool:
    """Gives whether it is a builtin that sets variables. `text` is its input, if that is known."""
    unknown, arguments = variables.unknowns.mark(doubt), [*variables.values["@"].values()]
    match command:
        case ["shift", *count]:
            variables.values["@"] = as_array(arguments[parse_count(next(iter(count), 1)) or 0 :], 1)
        case ["set", "--", *values]:
            variables.values["@"] = as_array(values, 1)
        case ["set", *options] if found := _EXPORTING_ALL.search(" ".join(options)):
            variables.exports_all = found[1] == "-"
        case ["let", assignment, *_] | ["printf", "-v", assignment, *_]:
            variables.set(re.split(r"\W", assignment)[0], {"0": unknown}, doubt.origin)
        case ["read" | "mapfile" | "readarray" as name, *words]:
            targets = [word for word in words if word.isidentifier()]
            is_array = name != "read" or any(re.fullmatch(r"-\w*a", word) for word in words)
            splits = -1 if is_array else len(targets) - 1  # The last variable gets the rest.
            parts = text.split(separator[0] if separator else None, splits)
            for number, target in enumerate(targets):
                own = parts if is_array else parts[number : number + 1]
                variables.set(target, as_array(own if text and own else [unknown]), doubt.origin)
        case _:
            return False
    return True


def calculate_into(variables: Variables, words: Words, nodes: Sequence[Node]) -> bool | None:
    """Follows what stands between (( and )), and gives its truth if that is known."""
    number = None
    for node in nodes:
        text = re.sub(r"^(\+\+|--)(\w+)$", r"\2\1", words.quoted(node).strip())
        text = re.sub(r"^(\w+)([+-])\2$", r"\1\2=1", text)
        found = _ASSIGNING.fullmatch(text)
        name, sign, rest = found.groups() if found else ("", "", text)
        number = words.number(f"{name}{sign}({rest})" if sign else rest)
        if name:
            doubt = words.unknown(node, "is no plain arithmetic")
            value = variables.unknowns.mark(doubt) if number is None else str(number)
            variables.set(name, {"0": value}, doubt.origin)
    return None if number is None else bool(number)
