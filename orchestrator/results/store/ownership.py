"""Tells the files that orch wrote from the user's, which it never replaces."""

import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from orchestrator.spec.diagnostics import InputError, Origin

_HEAD_BYTES = 1 << 12
_SIGNATURE = b"# Written by orch, which leaves it alone once it is edited (%08x).\n"

# How each kind of file that orch writes begins, by its suffix.
_BEGINNINGS = {
    ".json": rb'\{\s*"format": ?\d|\{"date": "[\d-]*", "backend"|\{\s*"hw": .*"recipe_fingerprint"',
    ".csv": rb"(\xef\xbb\xbf)?name,[a-z,]*model_id,simulated,verdict,",
    ".html": rb'\s*<!doctype html>.{0,400}img-src data: blob:">\s*<link rel="icon" href="data:,',
    ".sh": rb"#!.*?\n# Written by `orch plan --emit`",
    ".sbatch": rb"#!/bin/sh\n#SBATCH --job-name=.*\n#SBATCH --open-mode=append\n",
}


def add_checksum(text: bytes) -> bytes:
    """Puts a checksum line before a YAML file's text, so that a later edit can be detected."""
    return _SIGNATURE % zlib.crc32(text) + text


def is_replaceable(path: Path) -> bool:
    """Whether there is nothing at this path, or only a file that orch wrote."""
    try:
        if not path.is_file():
            return not os.path.lexists(path)
        if path.suffix == ".yaml":
            data = path.read_bytes()
            return data == add_checksum(data.partition(b"\n")[2])
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    beginnings = [_BEGINNINGS[path.suffix]] if path.suffix in _BEGINNINGS else _BEGINNINGS.values()
    return not head or any(re.match(beginning, head, re.DOTALL) for beginning in beginnings)


def refuse_to_replace(paths: Iterable[Path], option: str = "--out") -> None:
    if theirs := [str(path) for path in paths if not is_replaceable(path)]:
        message = f"{' and '.join(theirs[:3])} would be replaced, and orch did not write that"
        raise InputError.of("bad-out", message, "Move it, or name another place.", Origin(option))
