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

# A range such as node[01-04,07] has commas of its own.
_FIELD = re.compile(r"""(?:[^\s,;|"'\[]|\[[^\[\]]*\]|\[)+""")
_SETTING = re.compile(r"""[\w-]+ ?= ?(?:"[^"]*"|\S+)""")  # such as slots=8
_SLOTS = re.compile(r":\d{0,4}$")  # as in node01:8
_SECTION_OR_RULE = re.compile(r"\[[A-Za-z][\w:-]*\]|[-=+|:,; \t]+|sep=.")
# The titles of a column of hosts, best first.
_TITLES = (
    "hostname", "hostnames", "host", "hosts", "nodename", "nodelist", "node", "nodes", "name",
    "ip", "ipaddress", "address",
)  # fmt: skip
_ROLE = re.compile(
    r"prefill|decode|server|router|frontend|worker|head|master|leader|idle|alloc|mix|\d+(\.\d+)?",
    re.IGNORECASE,
)
_OF_EVERY_MACHINE = re.compile(r"localhost(\..*)?|ip6-.*|broadcasthost")  # in /etc/hosts


class _Row(NamedTuple):
    number: int
    fields: list[str]


def read_host_file(path: str) -> list[str]:
    """Gives each host once, in the file's order. Other columns, such as slots, are ignored."""
    rows = _rows_of(_lines_of(path))
    hosts: dict[str, None] = {}
    for row in rows:
        try:
            hosts |= dict.fromkeys(expand_hosts(_hosts_in(row, rows)))
            if len(hosts) > MAX_HOSTS:
                raise BadValueError(f"is past the limit of {MAX_HOSTS} hosts", "Shorten it.")
        except BadValueError as error:
            origin = Origin(path, row.number)
            raise InputError.of("bad-value", str(error), error.remedy, origin) from None
    if not hosts:
        raise InputError.of("bad-value", "names no host", "Write one on each line.", Origin(path))
    return list(hosts)


def _lines_of(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        message = f"cannot be read: {error.strerror}"
        raise InputError.of("unreadable-file", message, "Check the path.", Origin(path)) from None
    if len(raw) > MAX_FILE_BYTES:
        raise InputError.of("bad-value", "is past the limit of 1 MiB", "Shorten it.", Origin(path))
    text = raw.decode(json.detect_encoding(raw), "replace")
    lines = (line.partition("#")[0].rstrip() for line in text.splitlines())
    return ["" if _SECTION_OR_RULE.fullmatch(line.strip()) else line for line in lines]


def _rows_of(lines: Sequence[str]) -> list[_Row]:
    """Gives the fields that may be hosts. Under a header, those are the ones in its host column."""
    for start, line in enumerate(lines, 1):
        titles = [re.sub(r"[\W_]", "", cell).lower() for cell in _cells(line, line)]
        title = next((title for title in _TITLES if title in titles), None)
        is_whole_file = len(titles) == 1 and not any(lines[start:])  # It may be a host's name.
        if title and not is_whole_file and not any(cell[-1:].isdigit() for cell in titles):
            column = titles.index(title)
            cells = (_cells(row, line)[column : column + 1] for row in lines[start:])
            lines = [*[""] * start, *map("".join, cells)]
            break
    rows = (_Row(number, _fields(line)) for number, line in enumerate(lines, 1))
    return [row for row in rows if row.fields]


def _cells(line: str, header: str) -> list[str]:
    if delimiter := next((mark for mark in "\t;,|" if mark in header.strip()), None):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return line.split()


def _fields(line: str) -> list[str]:
    words = _FIELD.findall(_SETTING.sub("", line).removeprefix("- "))
    if words[1:] and _is_address(words[0]) and any(map(_OF_EVERY_MACHINE.fullmatch, words[1:])):
        return []
    if words and words[0].lower() in ("total", "total:"):  # the last row of a spreadsheet
        return []
    fields = [word if _is_address(word) else _SLOTS.sub("", word) for word in words]
    names = [field for field in fields if field and not _is_remark(field)]
    return names or [field for field in fields[:1] if not field.isdecimal()]


def _is_remark(field: str) -> bool:
    """Whether the field is a count, a role, a state or a GPU's name."""
    product = find_gpu_product(field)
    return bool(_ROLE.fullmatch(field) or (product and product.lower() == field.lower()))


def _hosts_in(row: _Row, rows: Sequence[_Row]) -> list[str]:
    """A line has one host and then facts about it, or else several hosts."""
    first, *rest = row.fields
    if not all(map(_is_address, row.fields)):
        rest = [field for field in rest if not _is_other_name(first, field)]
    elif len(rows) > 1 and any(not _are_alike(first, field) for field in rest):
        return [first]  # The others are its addresses on other networks.
    if len(rows) == 1 or all(_are_alike(first, field) for field in rest):
        return [first, *rest]
    if rows[0].fields[1:] and not _has_distinct_fields(rows):
        return [first]  # What several lines have in common, such as a rack, is no host.
    stranger = next(field for field in rest if not _are_alike(first, field))
    raise BadValueError(
        f"{describe(stranger)} could be another host, or a fact about {first}",
        'Write one host on each line, or add a first line that titles their column "host".',
    )


def _has_distinct_fields(rows: Sequence[_Row]) -> bool:
    fields = [field for row in rows for field in row.fields[1:]]
    return len(set(fields)) == len(fields)


def _is_other_name(host: str, field: str) -> bool:
    """Whether the field is the host's address, or a name such as node01-ib or node01.cluster."""
    shorter, longer = sorted((host, field), key=len)
    is_alias = longer.startswith((f"{shorter}.", f"{shorter}-")) or host == field
    return is_alias or _is_address(host) != _is_address(field)


def _are_alike(first: str, second: str) -> bool:
    """Whether they differ only in their last part, as node01 and node02, or gpu-a and gpu-b, do."""

    def family(name: str) -> str:
        is_numbered = re.search(r"[\d\]]", name) and not _is_address(name)
        return re.sub(r"\[.*?\]|\d+" if is_numbered else r"(?<=[-.])[^-.]+$", "", name)

    return family(first) == family(second)


def _is_address(field: str) -> bool:
    try:
        ipaddress.ip_address(field.partition("%")[0])
    except ValueError:
        return False
    return True
