"""Recognises a token's chunk without parsing it, which saves a third of its user-space CPU.

A server writes every token's event alike. So an event that has been parsed once gives a pattern
for those that differ from it only in their numbers and in the text of their strings.
"""

import re
from collections import deque
from collections.abc import Callable

Recogniser = Callable[[bytes], object]

LONGEST_SAMPLE = 2048
END_OF_CHUNK = b"}\n\n\r\n"  # of an event, and of the HTTP chunk around it

# A JSON string with any colon that makes it a key, a number, or what lies between those.
_PARTS = re.compile(rb'("(?:[^"\\]|\\.)*")(\s*:)?|(-?\d[\d.eE+-]*)|[^"\d-]+')
_ANY_TEXT = rb'"[^"]++(?<!\\)"'  # one with a quote in it is left to the parser
_ANY_NUMBER = rb"[\d.eE+-]++"

_recent: deque[Recogniser] = deque(maxlen=4)


def nothing(data: bytes) -> None:
    """The recogniser for when there is no sample."""


def recogniser_like(event: bytes) -> Recogniser:
    """It matches a read that is exactly one HTTP chunk, holding exactly one such event."""
    if len(event) > LONGEST_SAMPLE:
        return nothing
    # Making a pattern costs as much as dozens of chunks, so the streams share those that exist.
    chunk = b"%x\r\n%b\r\n" % (len(event), event)
    if known := next((recogniser for recogniser in _recent if recogniser(chunk)), None):
        return known
    made = re.compile(rb"[0-9a-fA-F]++\r\n%b\r\n" % _PARTS.sub(_pattern_of, event)).fullmatch
    _recent.appendleft(made)
    return made


def _pattern_of(part: re.Match[bytes]) -> bytes:
    string, colon, number = part.groups()
    if number:
        return _ANY_NUMBER
    return _ANY_TEXT if string and not colon and string != b'""' else re.escape(part[0])
