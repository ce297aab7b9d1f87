"""Takes secrets out of orch's own command line, which `ps` shows to every user of the machine."""

import contextlib
import os
from pathlib import Path

from orchestrator.config.marks import Marker

# In what follows the program's name in /proc/PID/stat, this field is where the arguments start.
_ARGUMENTS_START = 45


def hide_own_arguments() -> None:
    """Overwrites each secret with asterisks. Python has its own copy of the arguments by now."""
    with contextlib.suppress(OSError, IndexError):  # Only Linux has these files.
        line = Path("/proc/self/cmdline").read_bytes()
        words = [os.fsdecode(word) for word in line.split(b"\0")]
        marker = Marker()
        marker.in_words([word.removeprefix("--set=").removeprefix("--vary=") for word in words])
        if not marker.credentials:
            return
        for secret in sorted(map(os.fsencode, marker.credentials), key=len, reverse=True):
            line = line.replace(secret, b"*" * len(secret))
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(int(fields[_ARGUMENTS_START]))
            memory.write(line)
