"""Takes secrets out of orch's own command line, which `ps` shows to every user of the machine."""

import os
import sys

from orchestrator.spec.secrets.marks import Marker


def hide_own_arguments() -> None:
    """Replace each credential in this process's command line with asterisks."""
    marker = Marker()
    marker.in_words([word.removeprefix("--set=").removeprefix("--vary=") for word in sys.argv])
    if not marker.credentials:
        return
    line = " ".join(sys.argv)
    for secret in sorted(marker.credentials, key=len, reverse=True):
        line = line.replace(secret, "***")
    # Without this, setproctitle would also overwrite the process's environment in /proc.
    os.environ["SPT_NOENV"] = "1"
    from setproctitle import setproctitle

    setproctitle(line.encode(errors="replace").decode())
