"""Makes the folders and files that a server needs, and removes them when the server is forgotten.

Several servers may share one folder, even from several nodes of one file system. Each claims the
folder with a link to its `owner`, which is the folder of that server's own record and log. The last
server to release a shared folder removes it.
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
_CLAIMED_FOLDERS = "folders.json"
_EXPECTED_TRACES = "traces.json"


def make_private(folder: Path) -> None:
    """Create a folder that only this user can enter, or refuse one that others could have changed.

    The folder's name can be guessed, so somebody else may have put a folder or a link there.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        message = f"{folder} is not a folder that only you can write to"
        raise RefusedError(message, "Remove it, or set work_dir in the cluster file.")
    if status.st_mode & 0o077:
        folder.chmod(0o700)


def write_atomically(path: Path, text: str, mode: int | None = None) -> None:
    scratch = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    scratch.write_text(text, encoding="utf-8")
    if mode:
        scratch.chmod(mode)
    scratch.replace(path)


def claim(owner: Path, folders: list[str], files: dict[str, str]) -> None:
    """Create the folders and files that a server needs, and record that it uses those folders.

    `owner` is the folder with that server's record and log. Servers may share the other folders.
    """
    write_atomically(owner / _CLAIMED_FOLDERS, json.dumps(folders))
    for folder in map(Path, folders):
        make_private(folder)
        (folder / _CLAIMS).mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            _claim_link(owner, folder).symlink_to(owner)
    for path, text in files.items():
        # The folder keeps others out, and a container's own user must be able to read the file.
        write_atomically(Path(path), text, 0o644)


def release(owner: Path) -> None:
    """Remove a server's leftover profiler traces, and the folders that no other server uses.

    `owner` is the folder with that server's record and log, which lists them.
    """
    _remove_traces(owner)
    with contextlib.suppress(OSError, ValueError):
        for folder in map(Path, json.loads((owner / _CLAIMED_FOLDERS).read_text())):
            with contextlib.suppress(OSError):
                _claim_link(owner, folder).unlink()
                # The link of a server whose own folder was lost leads nowhere, and does not count.
                if not any(link.exists() for link in (folder / _CLAIMS).iterdir()):
                    shutil.rmtree(folder, ignore_errors=True)


def note_traces(owner: Path, folder: str | None, earlier: list[str]) -> None:
    """Record that a server's profiler traces in `folder` must be removed when it is cleaned up.

    The `earlier` traces stay, and a `folder` of None cancels the removal. The note is kept in
    `owner`, the folder with the server's record and log.
    """
    if owner.is_dir():
        note = {"folder": folder, "earlier": earlier}
        write_atomically(owner / _EXPECTED_TRACES, json.dumps(note))


def _remove_traces(owner: Path) -> None:
    with contextlib.suppress(OSError, ValueError):
        note = json.loads((owner / _EXPECTED_TRACES).read_text())
        if note["folder"]:
            folder = Path(note["folder"])
            for trace in folder.rglob("*.trace.json*"):
                if str(trace.relative_to(folder)) not in note["earlier"]:
                    trace.unlink()
            folder.rmdir()


def _claim_link(owner: Path, folder: Path) -> Path:
    return folder / _CLAIMS / "-".join(owner.parts[-2:])
