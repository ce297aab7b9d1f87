"""Opens users' text files in any Unicode encoding, and turns users' names into file names."""

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import TextIO


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """Open a text file for reading. It may be gzipped, and in UTF-8, UTF-16 or UTF-32."""
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return opener(path, "rt", encoding=encoding, errors=errors)


def safe_file_name(name: str) -> str:
    """Return `name` with each character that is unsafe in a file name replaced by an underscore.

    If anything was replaced, a checksum is appended, so that different names stay different.
    """
    safe = re.sub(r"^[.-]|[^A-Za-z0-9._@=+-]", "_", name)
    return safe if safe == name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"
