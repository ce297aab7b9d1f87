"""Opens a dataset or a trace as people save them, and tells the two apart."""

import contextlib
import gzip
import json
import re
import zlib
from pathlib import Path
from typing import TextIO

from orchestrator.spec.config.sweep import AGENTX, Sweep

_DATASET_KEY = re.compile(r'"(conversations?|messages|prompt|hash_ids)"\s*:')
_AIPERF_KEY = re.compile(r'"(session_id|requests|turns)"\s*:')


def open_text(path: Path, errors: str = "strict") -> TextIO:
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return opener(path, "rt", encoding=encoding, errors=errors)


def misnamed_dataset(sweep: Sweep) -> dict[str, str | None]:
    """Gives the keys to change if `trace` names a dataset, which aiperf would fail on."""
    if sweep.trace and sweep.trace != AGENTX and not sweep.dataset:
        with (
            contextlib.suppress(OSError, EOFError),
            open_text(Path(sweep.trace).expanduser(), "replace") as file,
        ):
            head = file.read(1 << 16)
            if _DATASET_KEY.search(head) and not _AIPERF_KEY.search(head):
                return {"trace": None, "dataset": sweep.trace}
    return {}


def file_name(name: str) -> str:
    """A safe file name that differs for different names."""
    safe = re.sub(r"^[.-]|[^A-Za-z0-9._@=+-]", "_", name)
    return safe if safe == name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"
