"""The user who runs orch. In many containers their uid has no entry in /etc/passwd."""

import getpass
import os
import pwd


def has_account() -> bool:
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        return False
    return True


def user_name() -> str:
    """Gives the login name, or else the uid.

    Paramiko, PyTorch and others fail on a user with no name, but they ask $USER first. So the uid
    is put there, for them and for the programs that orch starts.
    """
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        os.environ["USER"] = str(os.getuid())
        return os.environ["USER"]
