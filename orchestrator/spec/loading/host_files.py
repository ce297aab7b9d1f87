"""Reads a file of hosts: a plain list, a host file of MPI or PBS, /etc/hosts, or a table."""

import csv
import ipaddress
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.schema.gpus import find_gpu_product
from orchestrator.spec.schema.hostlist import MAX_HOSTS, expand_hosts
from orchestrator.spec.schema.validation import BadValueError, describe
from orchestrator.spec.yaml.reader import MAX_FILE_BYTES

# A comma ends a field, except inside a range such as node[01-04,07].
_FIELD = re.compile(r"""(?:[^\s,;|"'\[]|\[[^\[\]]*\]|\[)+""")
_SETTING = re.compile(r"""[\w-]+ ?= ?(?:"[^"]*"|\S+)""")  # An example is slots=8.
_SLOTS = re.compile(r":\d{0,4}$")  # An example is the end of node01:8.
_SECTION_OR_RULE = re.compile(r"\[[A-Za-z][\w:-]*\]|[-=+|:,; \t]+|sep=.")
# These are the titles that a column of hosts may have, in order of preference.
_TITLES = (
    "hostname", "hostnames", "host", "hosts", "nodename", "nodelist", "node", "nodes", "name",
    "ip", "ipaddress", "address",
)  # fmt: skip
_ROLE = re.compile(
    r"prefill|decode|server|router|frontend|worker|head|master|leader|idle|alloc|mix|\d+(\.\d+)?",
    re.IGNORECASE,
)
# Every machine has these names in its /etc/hosts.
_LOCAL_NAME = re.compile(r"localhost(\..*)?|ip6-.*|broadcasthost")


class _Row(NamedTuple):
    """A line of a file that lists hosts: its number, and the words on it that may be hosts."""

    number: int
    fields: list[str]


def read_host_file(path: str) -> list[str]:
    """Return the hosts that a file lists, in order and without repeats, ignoring other columns."""
    lines = enumerate(_keep_host_column(_read_lines(path)), 1)
    rows = [_Row(number, _host_fields(line)) for number, line in lines]
    rows = [row for row in rows if row.fields]
    hosts: dict[str, None] = {}
    for row in rows:
        try:
            hosts |= dict.fromkeys(expand_hosts(_hosts_in(row, rows)))
            if len(hosts) > MAX_HOSTS:
                raise BadValueError(f"exceeds the limit of {MAX_HOSTS} hosts", "List fewer hosts.")
        except BadValueError as error:
            origin = Origin(path, row.number)
            raise InputError.of("bad-value", str(error), error.remedy, origin) from None
    if not hosts:
        raise InputError.of(
            "bad-value", "names no host", "Write one host on each line.", Origin(path)
        )
    return list(hosts)


def _read_lines(path: str) -> list[str]:
    """Return a file's lines, with comments, [section] headings and table rules blanked out."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        message = f"cannot be read: {error.strerror}"
        raise InputError.of("unreadable-file", message, "Check the path.", Origin(path)) from None
    if len(raw) > MAX_FILE_BYTES:
        raise InputError.of(
            "bad-value",
            "exceeds the limit of 1 MiB",
            "Check that this file is a list of hosts.",
            Origin(path),
        )
    text = raw.decode(json.detect_encoding(raw), "replace")
    lines = (line.partition("#")[0].rstrip() for line in text.splitlines())
    return ["" if _SECTION_OR_RULE.fullmatch(line.strip()) else line for line in lines]


def _keep_host_column(lines: list[str]) -> list[str]:
    """If the lines are a table with a header, blank out all but the cells of its host column."""
    for start, header in enumerate(lines, 1):
        titles = [re.sub(r"[\W_]", "", cell).lower() for cell in _split_cells(header, header)]
        title = next((title for title in _TITLES if title in titles), None)
        # A single word with nothing below it is a host's name, even if the word is "node".
        is_single_host = len(titles) == 1 and not any(lines[start:])
        if title and not is_single_host and not any(cell[-1:].isdigit() for cell in titles):
            column = titles.index(title)
            cells = (_split_cells(line, header)[column : column + 1] for line in lines[start:])
            return [""] * start + ["".join(cell) for cell in cells]
    return lines


def _split_cells(line: str, header: str) -> list[str]:
    """Split a table's line at the delimiter that the table's header uses, or else at spaces."""
    for delimiter in "\t;,|":
        if delimiter in header.strip():
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return line.split()


def _host_fields(line: str) -> list[str]:
    """Return the words of a line that may be host names or addresses."""
    words = _FIELD.findall(_SETTING.sub("", line).removeprefix("- "))
    if words[1:] and _is_address(words[0]) and any(map(_LOCAL_NAME.fullmatch, words[1:])):
        return []
    if words and words[0].lower() in ("total", "total:"):  # This is a spreadsheet's last row.
        return []
    fields = [word if _is_address(word) else _SLOTS.sub("", word) for word in words]
    names = [field for field in fields if field and not _is_annotation(field)]
    return names or [field for field in fields[:1] if not field.isdecimal()]


def _is_annotation(field: str) -> bool:
    """Return whether a word in a host file is a count, a role, a state or a GPU, and so no host."""
    product = find_gpu_product(field)
    return bool(_ROLE.fullmatch(field) or (product and product.lower() == field.lower()))


def _hosts_in(row: _Row, rows: Sequence[_Row]) -> list[str]:
    """Return the hosts on a line of a host file, which has several, or one and facts about it.

    `rows`, all the lines of the file, help to decide which. Raise BadValueError if both remain
    possible.
    """
    first, *rest = row.fields
    if not all(map(_is_address, row.fields)):
        rest = [field for field in rest if not _is_other_name(first, field)]
    elif len(rows) > 1 and any(not _are_alike(first, field) for field in rest):
        return [first]  # The other fields are the host's addresses on other networks.
    if len(rows) == 1 or all(_are_alike(first, field) for field in rest):
        return [first, *rest]
    if rows[0].fields[1:] and not _has_distinct_fields(rows):
        return [first]  # A field that several lines share, such as a rack, is not a host.
    unclear = next(field for field in rest if not _are_alike(first, field))
    raise BadValueError(
        f"{describe(unclear)} could be another host, or a fact about {first}",
        'Write one host on each line, or add a first line that titles their column "host".',
    )


def _has_distinct_fields(rows: Sequence[_Row]) -> bool:
    """Return whether no word repeats in a host file's lines, ignoring each line's first word."""
    fields = [field for row in rows for field in row.fields[1:]]
    return len(set(fields)) == len(fields)


def _is_other_name(host: str, field: str) -> bool:
    """Return whether `field` is the address of `host`, or an alias such as node01-ib."""
    shorter, longer = sorted((host, field), key=len)
    is_alias = longer.startswith((f"{shorter}.", f"{shorter}-")) or host == field
    return is_alias or _is_address(host) != _is_address(field)


def _are_alike(first: str, second: str) -> bool:
    """Return whether two host names share a pattern, like node01 and node02 or gpu-a and gpu-b."""

    def pattern_of(name: str) -> str:
        is_numbered = re.search(r"[\d\]]", name) and not _is_address(name)
        return re.sub(r"\[.*?\]|\d+" if is_numbered else r"(?<=[-.])[^-.]+$", "", name)

    return pattern_of(first) == pattern_of(second)


def _is_address(field: str) -> bool:
    try:
        ipaddress.ip_address(field.partition("%")[0])
    except ValueError:
        return False
    return True
