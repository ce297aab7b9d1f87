"""The folders and files that are made for a process.

Several processes may have one folder, even on several nodes of one file system. Each leaves a link
to its own record there, and the last to go removes the folder.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
from pathlib import Path

from orchestrator.node.agent.commands import RefusedError

_CLAIMS = ".orch-claims"
_TRACES = "traces.json"


def make_private(folder: Path) -> None:
    """Its name can be guessed, so somebody else may have put a folder or a link there."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        message = f"{folder} is not a folder that only you can write to"
        raise RefusedError(message, "Remove it, or set work_dir in the cluster file.")
    if found.st_mode & 0o077:
        folder.chmod(0o700)


def write_atomically(path: Path, text: str, mode: int | None = None) -> None:
    scratch = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    scratch.write_text(text, encoding="utf-8")
    if mode:
        scratch.chmod(mode)
    scratch.replace(path)


def claim(owner: Path, folders: list[str], files: dict[str, str]) -> None:
    """`owner` is the folder of the process's record."""
    write_atomically(owner / "folders.json", json.dumps(folders))
    for folder in map(Path, folders):
        make_private(folder)
        (folder / _CLAIMS).mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            _claim_of(owner, folder).symlink_to(owner)
    for path, text in files.items():
        # The folder keeps others out, and a container's own user must be able to read the file.
        write_atomically(Path(path), text, 0o644)


def note_traces(owner: Path, folder: str | None, earlier: list[str]) -> None:
    """Has `release` remove the traces that appear in this folder. None takes the note back."""
    if owner.is_dir():
        write_atomically(owner / _TRACES, json.dumps({"folder": folder, "earlier": earlier}))


def _remove_traces(owner: Path) -> None:
    with contextlib.suppress(OSError, ValueError):
        note = json.loads((owner / _TRACES).read_text())
        if note["folder"]:
            folder = Path(note["folder"])
            for trace in folder.rglob("*.trace.json*"):
                if str(trace.relative_to(folder)) not in note["earlier"]:
                    trace.unlink()
            folder.rmdir()


def release(owner: Path) -> None:
    _remove_traces(owner)
    with contextlib.suppress(OSError, ValueError):
        for folder in map(Path, json.loads((owner / "folders.json").read_text())):
            with contextlib.suppress(OSError):
                _claim_of(owner, folder).unlink()
                # The link of a process that was lost without a trace leads nowhere.
                if not any(link.exists() for link in (folder / _CLAIMS).iterdir()):
                    shutil.rmtree(folder, ignore_errors=True)


def _claim_of(owner: Path, folder: Path) -> Path:
    return folder / _CLAIMS / "-".join(owner.parts[-2:])
