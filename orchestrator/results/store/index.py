"""Keeps an index of results folders in orch's home, so that runs can be found from any folder."""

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
    """A record, in orch's list of past runs, that a command began to write results to a folder.

    A record that an earlier release wrote has only the folder.
    """

    folder: str
    name: str = ""  # The name of the topology, the suite or the model.
    command: str = ""
    time: float = 0


def add_to_index(home: Path, folder: Path, name: str = "", command: str = "") -> None:
    """Add a results folder to the index in orch's home. Do nothing if that cannot be written."""
    entry = IndexEntry(str(folder.resolve()), name, command, time.time())
    digest = hashlib.sha256(os.fsencode(entry.folder)).hexdigest()[:24]
    with contextlib.suppress(RunError, UnicodeError):
        write_document(home / "runs" / f"{digest}.json", entry)


def read_index(home: Path) -> list[IndexEntry]:
    """Return the records of past runs in `home`/runs, for the folders that still exist."""
    entries = []
    for path in (home / "runs").glob("*.json"):
        with contextlib.suppress(RunError):
            entries.append(read_document(path, IndexEntry, ""))
    return [entry for entry in entries if os.path.isdir(entry.folder)]


def known_folders(home: Path) -> list[Path]:
    """Return every folder in ./results, and every results folder on record in orch's `home`.

    A folder in ./results is not on record if it was copied there, or written with another home.
    """
    nearby = [path.resolve() for path in RESULTS.glob("[!.]*") if os.path.isdir(path)]
    indexed = [Path(entry.folder) for entry in read_index(home)]
    return list(dict.fromkeys([*nearby, *indexed]))
