"""Expands host lists in SLURM's notation, such as `node[01-04,07],login`."""

import itertools
import math
import re
from collections import Counter
from typing import Annotated

from orchestrator.spec.schema.validation import BadValueError, describe
from orchestrator.spec.schema.values import parsed_by

MAX_HOSTS = 16384

_HOST_PATTERN = re.compile(r"(?:[^\s,\[]|\[[^\[\]]*\]|\[)+")
_RANGE = re.compile(r"\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?\s*")
_HOST = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_REMEDY = "Write names or IPv4 addresses, such as node[01-04] or [gpu-a, gpu-b]."


def expand_hosts(value: object) -> list[str]:
    """Return every host that a text such as "node[01-04]", or a list of such texts, names."""
    hosts: list[str] = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, str):
            raise BadValueError(f"{describe(item)} is not a host", _REMEDY)
        for pattern in _HOST_PATTERN.findall(item):
            hosts += _expand_pattern(pattern, max_hosts=MAX_HOSTS - len(hosts))
    if not hosts and value != []:
        raise BadValueError("names no host", _REMEDY)
    for host, count in Counter(hosts).items():
        if count > 1:
            raise BadValueError(f"{host} is listed twice", "List each host once.")
    return hosts


def _expand_pattern(pattern: str, max_hosts: int) -> list[str]:
    """Return the hosts of one pattern such as "rack[1-2]-node[01-04]"."""
    pieces = re.split(r"\[([^\[\]]*)\]", pattern)
    literals = pieces[::2]
    brackets = [_parse_ranges(text, pattern) for text in pieces[1::2]]
    if not _HOST.fullmatch("0".join(literals)):
        remedy = (
            "Write only the host here, and give the user and port under ssh in the cluster file."
            if re.search("[@:]", pattern)
            else _REMEDY
        )
        raise BadValueError(f"{describe(pattern)} is not a host name", remedy)
    if math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets) > max_hosts:
        raise BadValueError(f"has more than the limit of {MAX_HOSTS} hosts", "Check the ranges.")
    choices = [
        [str(number).zfill(width) for numbers, width in ranges for number in numbers]
        for ranges in brackets
    ]
    template = "{}".join(literals)
    return [template.format(*numbers) for numbers in itertools.product(*choices)]


def _parse_ranges(text: str, pattern: str) -> list[tuple[range, int]]:
    """Parse the inside of brackets, such as "01-04,07", into ranges and their widths in digits."""
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not match or not numbers:
            raise BadValueError(
                f"{describe(pattern)} has a bad range", "Write rising numbers: node[01-04,07]."
            )
        ranges.append((numbers, len(match[1])))
    return ranges


Hosts = Annotated[list[str], parsed_by(expand_hosts, str | list[str])]
