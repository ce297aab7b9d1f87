"""Recognises a token's chunk without parsing it, which saves a third of the user-space CPU.

A server writes the event of every token in the same shape. So one parsed event gives a regular
expression for all events that differ from it only in their numbers and the text of their strings.
"""

import re
from collections import deque
from collections.abc import Callable

# A function whose result is true if the bytes of one read are exactly one token's HTTP chunk.
Matcher = Callable[[bytes], object]

MAX_SAMPLE_BYTES = 2048
END_OF_CHUNK = b"}\n\n\r\n"  # These bytes end an event, and then the HTTP chunk around it.

# This splits JSON into strings (with the colon, if one is a key), numbers, and all else.
_JSON_PARTS = re.compile(rb'("(?:[^"\\]|\\.)*")(\s*:)?|(-?\d[\d.eE+-]*)|[^"\d-]+')
# A string that has a quote in it does not match, and is left to the parser.
_ANY_TEXT = rb'"[^"]++(?<!\\)"'
_ANY_NUMBER = rb"[\d.eE+-]++"

# Compiling a pattern costs as much as parsing dozens of chunks, so the streams share patterns.
_recent_matchers: deque[Matcher] = deque(maxlen=4)


def match_nothing(data: bytes) -> None:
    """Return None for any bytes, as a stand-in for a regex's `fullmatch` that never matches."""


def matcher_for(event: bytes) -> Matcher:
    """Return a regex matcher for an HTTP chunk that holds one server-sent event like `event`.

    The JSON must be the same apart from its numbers and non-empty string values. If `event` is very
    long, the matcher matches nothing.
    """
    if len(event) > MAX_SAMPLE_BYTES:
        return match_nothing
    chunk = b"%x\r\n%b\r\n" % (len(event), event)
    for matcher in _recent_matchers:
        if matcher(chunk):
            return matcher
    event_pattern = _JSON_PARTS.sub(_pattern_for_part, event)
    matcher = re.compile(rb"[0-9a-fA-F]++\r\n%b\r\n" % event_pattern).fullmatch
    _recent_matchers.appendleft(matcher)
    return matcher


def _pattern_for_part(part: re.Match[bytes]) -> bytes:
    """Return a regex for one piece of JSON: a wildcard for a number or a non-empty string value.

    Any other piece, such as a key or punctuation, must match literally.
    """
    string, colon, number = part.groups()
    if number:
        return _ANY_NUMBER
    if string and not colon and string != b'""':
        return _ANY_TEXT
    return re.escape(part[0])
