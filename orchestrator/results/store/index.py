"""Remembers where results were written, so that they can be found from any folder."""

import contextlib
import hashlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from orchestrator.results.store.files import read_document, write_document
from orchestrator.results.store.run_folder import RESULTS
from orchestrator.spec.diagnostics import RunError


@dataclass(frozen=True)
class IndexEntry:
    """A note that a command began to write to a folder. Older notes have only the folder."""

    folder: str
    name: str = ""  # of the topology, the suite or the model
    command: str = ""
    time: float = 0


def add_to_index(home: Path, folder: Path, name: str = "", command: str = "") -> None:
    """Note a results folder in the home. A home that cannot be written to does not stop a run."""
    real = str(folder.resolve())
    digest = hashlib.sha256(os.fsencode(real)).hexdigest()[:24]
    with contextlib.suppress(RunError, UnicodeError):
        write_document(
            home / "runs" / f"{digest}.json", IndexEntry(real, name, command, time.time())
        )


def read_index(home: Path) -> list[IndexEntry]:
    """Return the notes of the folders that still exist."""
    starts = []
    for path in (home / "runs").glob("*.json"):
        with contextlib.suppress(RunError):
            starts.append(read_document(path, IndexEntry, ""))
    return [start for start in starts if os.path.isdir(start.folder)]


def known_folders(home: Path) -> list[Path]:
    """Return the noted folders, and those in ./results, which another home may have written."""
    nearby = [path.resolve() for path in RESULTS.glob("[!.]*") if os.path.isdir(path)]
    return list(dict.fromkeys([*nearby, *(Path(start.folder) for start in read_index(home))]))
