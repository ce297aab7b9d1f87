"""Names the user who runs orch, also in a container whose /etc/passwd lacks the user's uid."""

import getpass
import os
import pwd


def has_account() -> bool:
    """Return whether the current uid has an entry in the system's user database."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        return False
    return True


def user_name() -> str:
    """Return the current user's login name, or the uid if the user has no name.

    Paramiko, PyTorch and others fail for a user with no name, but they read $USER first. So this
    also sets $USER to the uid, for those libraries and for the programs that orch starts.
    """
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        os.environ["USER"] = str(os.getuid())
        return os.environ["USER"]
