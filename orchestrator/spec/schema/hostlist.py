"""Expands host lists in SLURM's notation: `node[01-04,07],login`."""

import itertools
import math
import re
from collections import Counter

from orchestrator.spec.schema.validation import BadValueError, describe

MAX_HOSTS = 16384

_ENTRY = re.compile(r"(?:[^\s,\[]|\[[^\[\]]*\]|\[)+")
_RANGE = re.compile(r"\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?\s*")
_HOST = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_REMEDY = "Write names or IPv4 addresses, such as node[01-04] or [gpu-a, gpu-b]."


def expand_hosts(value: object) -> list[str]:
    hosts: list[str] = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, str):
            raise BadValueError(f"{describe(item)} is not a host", _REMEDY)
        for entry in _ENTRY.findall(item):
            hosts += _expand(entry, room=MAX_HOSTS - len(hosts))
    if not hosts and value != []:
        raise BadValueError("names no host", _REMEDY)
    if repeated := [host for host, count in Counter(hosts).items() if count > 1]:
        raise BadValueError(f"{repeated[0]} is listed twice", "List each host once.")
    return hosts


def _expand(entry: str, room: int) -> list[str]:
    pieces = re.split(r"\[([^\[\]]*)\]", entry)
    literals, brackets = pieces[::2], [_ranges(text, entry) for text in pieces[1::2]]
    if not _HOST.fullmatch("0".join(literals)):
        remedy = "Give the user and port under ssh." if re.search("[@:]", entry) else _REMEDY
        raise BadValueError(f"{describe(entry)} is not a host name", remedy)
    if math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets) > room:
        raise BadValueError(f"has more than the limit of {MAX_HOSTS} hosts", "Check the ranges.")
    choices = [
        [str(number).zfill(width) for numbers, width in ranges for number in numbers]
        for ranges in brackets
    ]
    return ["{}".join(literals).format(*chosen) for chosen in itertools.product(*choices)]


def _ranges(text: str, entry: str) -> list[tuple[range, int]]:
    """Each range in one pair of brackets, with the width that its numbers are padded to."""
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not match or not numbers:
            raise BadValueError(
                f"{describe(entry)} has a bad range", "Write rising numbers: node[01-04,07]."
            )
        ranges.append((numbers, len(match[1])))
    return ranges
