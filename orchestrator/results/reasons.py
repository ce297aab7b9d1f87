"""What lowers a point's verdict, or is worth saying beside it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Verdict = Literal["valid", "unverified", "invalid"]


class Reason(NamedTuple):
    effect: Literal["invalid", "unverified", "note"]
    code: str
    text: str


def gravest(effects: Iterable[str]) -> Verdict:
    found = set(effects)
    return "invalid" if "invalid" in found else "unverified" if "unverified" in found else "valid"


PROFILED = "profiled"  # the code of the reason that a point under the profiler is invalid
