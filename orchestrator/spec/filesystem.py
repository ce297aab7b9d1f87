"""Opens a dataset or a trace as people save them, and tells the two apart."""

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import TextIO


def open_text(path: Path, errors: str = "strict") -> TextIO:
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return opener(path, "rt", encoding=encoding, errors=errors)


def safe_file_name(name: str) -> str:
    """A safe file name that differs for different names."""
    safe = re.sub(r"^[.-]|[^A-Za-z0-9._@=+-]", "_", name)
    return safe if safe == name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"
