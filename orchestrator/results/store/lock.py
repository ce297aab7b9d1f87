"""A lock made of a folder and an owner record, because homes are on NFS."""

import contextlib
import errno
import json
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from orchestrator.results.store.files import (
    CannotWriteError,
    translate_write_errors,
    write_document,
)
from orchestrator.spec.account import user_name
from orchestrator.spec.diagnostics import RunError

# A pid on another machine cannot be checked, so the owner touches its record as a heartbeat.
HEARTBEAT_SECONDS = 10
ABANDONED_SECONDS = 120


class LockedError(RunError):
    """Another command that is still alive holds the lock."""


@contextlib.contextmanager
def hold_lock(
    path: Path, purpose: str, what: str = "this deployment", *, is_optional: bool = False
) -> Iterator[None]:
    """Raises LockedError at once if a living process holds the lock.

    With `is_optional`, a disk that is full or read-only does not stop the caller.
    """
    token = secrets.token_hex(8)
    # The folder is filled and then renamed, which succeeds only onto nothing or an empty folder.
    # So a held lock always names its owner, and removing that one record releases it.
    claim = path.with_name(f".{token}.claim")
    owner = {
        "purpose": purpose,
        "user": user_name(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "born": _born(os.getpid()),
        "since": time.strftime("%Y-%m-%d %H:%M:%S"),
    }
    released = threading.Event()
    try:
        try:
            write_document(claim / token, owner)
            with translate_write_errors(path):
                while not _renamed(claim, path):
                    # The file server's clock, which also stamps the owner's heartbeat.
                    _clear_if_abandoned(path, what, now=claim.stat().st_mtime)
        except CannotWriteError:
            if not is_optional:
                raise
            with contextlib.suppress(OSError):
                _clear_if_abandoned(path, what, now=time.time())
        threading.Thread(target=_beat, args=[path / token, released], daemon=True).start()
        yield
    finally:
        released.set()
        shutil.rmtree(claim, ignore_errors=True)
        with contextlib.suppress(OSError):
            (path / token).unlink()
            path.rmdir()


def lock_purpose(path: Path) -> str | None:
    """The purpose of the command that took the lock and has not released it."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        for record in path.iterdir():
            return str(json.loads(record.read_text())["purpose"])
    return None


def _beat(record: Path, released: threading.Event) -> None:
    while not released.wait(HEARTBEAT_SECONDS):
        with contextlib.suppress(OSError):
            os.utime(record)


def _renamed(claim: Path, path: Path) -> bool:
    try:
        claim.rename(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _clear_if_abandoned(path: Path, what: str, now: float) -> None:
    with contextlib.suppress(FileNotFoundError):
        for record in path.iterdir():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                _refuse_if_held(json.loads(record.read_text()), what, now - record.stat().st_mtime)
            record.unlink()


def _refuse_if_held(owner: dict[str, Any], what: str, silent_seconds: float) -> None:
    is_here = owner["host"] == socket.gethostname()
    if _born(owner["pid"]) != owner["born"] if is_here else silent_seconds > ABANDONED_SECONDS:
        return
    lapse = f" If it is gone, its lock lapses within {ABANDONED_SECONDS} s."
    raise LockedError.of(
        "locked",
        f"`orch {owner['purpose']}` has been at work on {what} since {owner['since']} "
        f"(pid {owner['pid']}, {owner['user']}@{owner['host']})",
        "Wait for it, or stop it." + ("" if is_here else lapse),
    )


def _born(pid: int) -> int | None:
    """The start in hundredths of a second from boot, which setting the clock does not change."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round((process.create_time() - psutil.boot_time()) * 100)
    except psutil.Error:
        return None
