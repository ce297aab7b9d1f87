"""Reads YAML into nodes.

This builds on PyYAML's event stream, because its loaders guess types by YAML 1.1, let a duplicate
key win in silence, and put no bound on nesting or alias expansion.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.secrets.environment import FromEnv, variables_in
from orchestrator.spec.secrets.marks import mask_credentials
from orchestrator.spec.yaml.node import Bare, Formula, YamlNode, nest_under

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_EXPANDED_CHARACTERS = 8 * MAX_FILE_BYTES

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = {"", "~", "null", "Null", "NULL"}
_TEXT_TAG = "tag:yaml.org,2002:str"
_OWN_TAGS = ("!expr", "!env", "!public_env", "!env_expr")
_TYPOGRAPHIC_QUOTES = set("\u2018\u2019\u201c\u201d\u201e")
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
_UNDECODABLE = "\N{REPLACEMENT CHARACTER}"

# It is told of a key that is given twice, with its first value and its last, which then wins.
OnDuplicate = Callable[[str, YamlNode, YamlNode], None]


def read_file_text(path: Path, label: str) -> str:
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError.of(
            "unreadable-file", f"cannot be read: {error.strerror}", "Check the path.", Origin(label)
        ) from None
    if len(raw) > MAX_FILE_BYTES:
        raise InputError.of(
            "input-too-large",
            f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB",
            "Check that this is the file you meant.",
            Origin(label),
        )
    # Bytes in a legacy encoding are harmless in a comment, so they are refused only in a value.
    return raw.decode(json.detect_encoding(raw), errors="replace")


def read_file(
    path: Path, label: str, *, is_foreign: bool = False, on_duplicate: OnDuplicate | None = None
) -> YamlNode:
    """Read a file that holds one map. Messages call it `label`. A foreign one may have no tags."""
    text = read_file_text(path, label)
    if fence := re.search(r"(?:\A\s*|^)(```|~~~)", text, re.MULTILINE):
        message = f"has a Markdown code fence ({fence[1]}), which is not YAML"
        remedy = "Remove the fence lines above and below the text that was pasted."
        line = text.count("\n", 0, fence.start(1)) + 1
        raise InputError.of("yaml-syntax", message, remedy, Origin(label, line))
    root = read_text(text, label, is_foreign=is_foreign, on_duplicate=on_duplicate)
    if not isinstance(root.value, dict):
        found = "is empty" if root.value is None else "is not a map of keys and values"
        remedy = 'Write one "key: value" per line; `orch init` writes starter files.'
        raise InputError.of("not-a-map", found, remedy, Origin(label, root.line))
    # As in Compose files, a key that starts with x- only holds anchors.
    return replace(root, value={k: v for k, v in root.value.items() if not k.startswith("x-")})


def read_text(
    text: str,
    label: str,
    *,
    numbered: bool = True,
    is_foreign: bool = False,
    on_duplicate: OnDuplicate | None = None,
) -> YamlNode:
    builder = _Builder(yaml.parse(text, _LOADER), label, numbered, is_foreign, on_duplicate)
    try:
        return builder.document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, label, numbered) from None
    except (yaml.YAMLError, UnicodeError) as error:
        lines = enumerate(text.splitlines(), 1)
        line = next((n for n, row in lines if not row.replace("\t", "").isprintable()), None)
        raise InputError.of(
            "yaml-syntax",
            f"is not plain text: {str(error).splitlines()[0]}",
            "Remove the control character, and save the file as UTF-8.",
            Origin(label, line if numbered else None),
        ) from None


def nest_dotted_keys(root: YamlNode) -> YamlNode:
    """Nests the top-level keys that have dots: `decode.mtp: 1` stands for `decode: {mtp: 1}`."""
    assert isinstance(root.value, dict)
    result = replace(root, value={key: v for key, v in root.value.items() if "." not in key})
    for key, value in root.value.items():
        if len(path := key.split(".")) == 1:
            continue
        if not all(path) or len(path) > MAX_DEPTH:
            remedy = "Give a key such as decode.workers."
            raise InputError.of("unknown-key", "does not fit here", remedy, root.origin(key))
        if path[0] == "matrix":  # An axis is itself a dotted key.
            path = ["matrix", key.partition(".")[2]]
        given = nest_under(path, value)
        short = result.child("frontend")
        if path[0] == "frontend" and short and isinstance(short.value, str):
            result = result.overlay(nest_under(["frontend", "type"], short))
        if earlier := _given_twice(result, given):
            message = f"is given twice, also on line {earlier.line}"
            raise InputError.of("duplicate-key", message, "Keep one of them.", root.origin(key))
        result = result.overlay(given)
    return replace(result, line=root.line)


def _given_twice(first: YamlNode, second: YamlNode) -> YamlNode | None:
    """Gives the value in `first` that `second` would replace, if there is one."""
    if not (isinstance(first.value, dict) and isinstance(second.value, dict)):
        return first
    shared = (key for key in second.value if key in first.value)
    clashes = (_given_twice(first.value[key], second.value[key]) for key in shared)
    return next(filter(None, clashes), None)


def _unset_variables(events: Iterable[yaml.Event]) -> list[str]:
    """Return "$NAME" for each variable that these events read and the environment lacks."""
    names = [
        name
        for event in events
        if isinstance(event, yaml.ScalarEvent) and event.tag in _OWN_TAGS and event.tag != "!expr"
        for name in variables_in(event.value, is_expression=event.tag == "!env_expr")
    ]
    # The secret itself may stand where the variable's name belongs.
    return [
        f"${mask_credentials('', name)}" for name in dict.fromkeys(names) if name not in os.environ
    ]


def _syntax_error(error: yaml.MarkedYAMLError, text: str, label: str, numbered: bool) -> InputError:
    lines = text.splitlines() or [""]
    number = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    message = f"is not valid YAML: {error.problem}"
    if numbered and error.context and error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    remedy = "Check the indentation and brackets, and put text with : # { [ * or quotes in quotes."
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, so it can get there first
        return InputError.of("input-too-large", _TOO_DEEP, "Flatten the value.", Origin(label))
    if "\t" in lines[number - 1]:
        remedy = "This line has a tab. YAML indents with spaces only."
    elif "\N{NO-BREAK SPACE}" in "".join(lines[max(number - 2, 0) : number]):
        remedy = "This line or the last has a no-break space, as web pages have. Retype its spaces."
    return InputError.of(
        "yaml-syntax", message, remedy, Origin(label, number if numbered else None)
    )


@dataclass(frozen=True)
class _Anchor:
    node: YamlNode
    values: int
    characters: int
    height: int


class _Builder:
    def __init__(
        self,
        events: Iterator[yaml.Event],
        label: str,
        numbered: bool,
        is_foreign: bool,
        on_duplicate: OnDuplicate | None,
    ) -> None:
        self.is_foreign, self.on_duplicate = is_foreign, on_duplicate
        self.events, self.label, self.numbered = events, label, numbered
        self.anchors: dict[str, _Anchor] = {}
        self.values = self.characters = self.deepest = 0

    def document(self) -> YamlNode:
        found = YamlNode(None, self.label)
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                node = self.node(event, ())
                if found.value is not None and node.value is not None:
                    message, remedy = "a second YAML document starts here", 'Remove the "---" line.'
                    raise self.error("yaml-syntax", node.line, (), message, remedy)
                found = found if node.value is None else node
        return found

    def node(self, event: yaml.Event, path: tuple[str, ...]) -> YamlNode:
        line = event.start_mark.line + 1 if self.numbered and event.start_mark else None
        if isinstance(event, yaml.AliasEvent):
            return self.alias(str(event.anchor), line, path)
        values, characters, deepest = self.values, self.characters, self.deepest
        self.deepest = 0
        self.spend(1, len(getattr(event, "value", "")), len(path), line)
        if isinstance(event, yaml.ScalarEvent):
            node = YamlNode(self.scalar(event, line, path), self.label, line)
        elif tag := getattr(event, "tag", None):
            raise self.unknown_tag(tag, line, path)
        elif isinstance(event, yaml.MappingStartEvent):
            node = YamlNode(self.mapping(path), self.label, line)
        else:
            items = [self.node(item, (*path, str(n))) for n, item in enumerate(self.children())]
            node = YamlNode(items, self.label, line)
        if name := getattr(event, "anchor", None):
            self.anchors[name] = _Anchor(
                node, self.values - values, self.characters - characters, self.deepest - len(path)
            )
        self.deepest = max(deepest, self.deepest)
        return node

    def children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def alias(self, name: str, line: int | None, path: tuple[str, ...]) -> YamlNode:
        if name not in self.anchors:
            remedy = f"Define &{name} above, outside this value; or quote text that starts with *."
            raise self.error("yaml-syntax", line, path, f"*{name} names no anchor", remedy)
        anchor = self.anchors[name]
        self.spend(anchor.values, anchor.characters, len(path) + anchor.height, line)
        return anchor.node

    def scalar(
        self, event: yaml.ScalarEvent, line: int | None, path: tuple[str, ...]
    ) -> str | Formula | None:
        if _UNDECODABLE in event.value or "\0" in event.value:
            message = "has a NUL, or bytes that are not UTF-8"
            raise self.error("bad-encoding", line, path, message, "Save the file as UTF-8.")
        if self.is_foreign and event.tag in _OWN_TAGS:
            raise self.error("yaml-syntax", line, path, f"has orch's tag {event.tag}", "Remove it.")
        if event.tag == "!expr":
            return Formula(event.value)
        if event.tag in _OWN_TAGS:
            return self.from_environment(event, line, path)
        if event.tag not in (None, _TEXT_TAG):
            raise self.unknown_tag(event.tag, line, path)
        if event.tag or event.style:
            return str(event.value)
        if event.value[:1] in _TYPOGRAPHIC_QUOTES:
            message = "starts with typographic quotes, which would become part of the value"
            remedy = "Use straight quotes: instead of them or, to keep them, around them."
            raise self.error("yaml-syntax", line, path, message, remedy)
        return None if event.value in _NULLS else Bare(event.value)

    def from_environment(
        self, event: yaml.ScalarEvent, line: int | None, path: tuple[str, ...]
    ) -> str | Formula:
        try:
            text = FromEnv.read(event.value, is_expression=event.tag == "!env_expr")
        except KeyError:
            # The rest of the file is searched too, so that one error names all that is missing.
            first, *others = _unset_variables([event, *self.events])
            remedy = "Export it where orch runs."
            if others:
                remedy = f"Export it where orch runs, and also {', '.join(others)}."
            raise self.error("unset-variable", line, path, f"{first} is not set", remedy) from None
        if event.tag == "!env_expr":
            return Formula(str(text), text)
        return str(text) if event.tag == "!public_env" else text

    def mapping(self, path: tuple[str, ...]) -> dict[str, YamlNode]:
        own: dict[str, YamlNode] = {}
        for event in self.children():
            key = self.node(event, path)
            if not isinstance(key.value, str):
                remedy = "If the value is text with braces or a colon, put it in quotes."
                raise self.error("yaml-syntax", key.line, path, "a key is not text", remedy)
            name = str(key.value)
            if name in own and not self.on_duplicate:
                first = f", first on line {own[name].line}" if self.numbered else ""
                message, remedy = f"is given twice{first}", "Keep one of them."
                raise self.error("duplicate-key", key.line, (*path, name), message, remedy)
            value = YamlNode(self.node(next(self.events), (*path, name)).value, key.file, key.line)
            if name in own and self.on_duplicate:
                self.on_duplicate(name, own[name], value)
            own[name] = value
        merge = own.pop("<<", None)
        return self.inherited(merge, path) | own if merge else own

    def inherited(self, merge: YamlNode, path: tuple[str, ...]) -> dict[str, YamlNode]:
        entries: dict[str, YamlNode] = {}
        for source in reversed(merge.value) if isinstance(merge.value, list) else [merge]:
            if not isinstance(source.value, dict):
                message, remedy = '"<<" merges only maps', "Write <<: *name, for a map with &name."
                raise self.error("yaml-syntax", merge.line, path, message, remedy)
            entries |= source.value
        return entries

    def spend(self, values: int, characters: int, depth: int, line: int | None) -> None:
        self.values += values
        self.characters += characters
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise self.error("input-too-large", line, (), _TOO_DEEP, "Flatten the value.")
        if self.values > MAX_VALUES or self.characters > MAX_EXPANDED_CHARACTERS:
            message = (
                f"with its aliases expanded, passes the limit of {MAX_VALUES} values "
                f"or {MAX_EXPANDED_CHARACTERS >> 20} MiB of text"
            )
            raise self.error("input-too-large", line, (), message, "Use fewer values or aliases.")

    def unknown_tag(self, tag: str, line: int | None, path: tuple[str, ...]) -> InputError:
        remedy = (
            f"The only tags are {', '.join(_OWN_TAGS)}, on text. Quote text that starts with !."
        )
        return self.error("yaml-syntax", line, path, f"the tag {tag} is not allowed here", remedy)

    def error(
        self, code: str, line: int | None, path: tuple[str, ...], message: str, remedy: str
    ) -> InputError:
        return InputError.of(code, message, remedy, Origin(self.label, line, ".".join(path)))
