"""Log lines that explain a failure. They are data: an engine's own file, then signatures.yaml."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

# fatal: the process fails by itself. transfer: requests fail, and it may live on.
# casualty: it fails because another has.
Kind = Literal["fatal", "transfer", "casualty"]


@dataclass(frozen=True)
class Signature:
    kind: Kind
    pattern: str
    cause: str = ""  # none if the line says only that it failed
    remedy: str = ""


@dataclass(frozen=True)
class Sighting:
    signature: Signature
    line: str


@functools.cache
def load_signatures(own: Path) -> list[Signature]:
    """Those that name a cause come first."""
    paths = (own, Path(__file__).with_suffix(".yaml"))
    found = [Signature(**row) for path in paths for row in yaml.safe_load(path.read_bytes())]
    return sorted(found, key=lambda signature: (not signature.cause, signature.kind != "fatal"))


def sight(signatures: Sequence[Signature], lines: Sequence[str], *kinds: Kind) -> Sighting | None:
    """The first signature of these kinds that any line has, with the first such line."""
    text = "\n".join(lines)
    for signature in signatures:
        if signature.kind in kinds and (found := re.search(signature.pattern, text, re.MULTILINE)):
            return Sighting(signature, lines[text.count("\n", 0, found.start())])
    return None
