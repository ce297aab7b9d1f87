"""Asks the OpenSSH programs what the user's ssh_config and known_hosts say about a host.

Fabric's own reader ignores Include and fails on common Match lines, and Paramiko's knows no
wildcards in known_hosts. Paramiko is used only where OpenSSH refuses to run: for a uid that has no
entry in /etc/passwd, as in many containers.
"""

import contextlib
import os
import pwd
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import paramiko
from paramiko.hostkeys import InvalidHostKey

from orchestrator.deploy.allocations.base import UnreachableError
from orchestrator.spec.account import has_account, user_name
from orchestrator.spec.schema.cluster import Ssh

_SYSTEM_KNOWN_HOSTS = "/etc/ssh/ssh_known_hosts"
_DEFAULT_KEYS = ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"]


@dataclass(frozen=True)
class Destination:
    """How to log in to one host, with ssh_config and the cluster file's `ssh` keys applied."""

    hostname: str
    port: int
    user: str
    identity_files: list[str]
    is_direct: bool  # whether the host is reached with no jump host or proxy
    key_name: str  # the host's name in known_hosts
    known_hosts: list[str]  # the paths of the known_hosts files
    login: list[str]  # the ssh command that logs in with these settings
    jumps: list[str]  # the jump hosts, as ProxyJump lists them


def resolve(host: str, ssh: Ssh, through: Sequence[str] = ()) -> Destination:
    """Return the settings with which ssh would log in to the host, `through` those jump hosts."""
    if not has_account():
        return _resolve_with_paramiko(host, ssh)
    options = _options(ssh, through)
    config: dict[str, list[str]] = defaultdict(list)
    for line in _run(host, ["ssh", "-G", *options, "--", host], ok=(0,)).splitlines():
        key, _, value = line.partition(" ")
        config[key].append(value)
    hostname, port = config["hostname"][0], int(config["port"][0])
    listed_files = " ".join(config["userknownhostsfile"] + config["globalknownhostsfile"]).split()
    known_hosts = [os.path.expanduser(path) for path in listed_files]
    identity_files = _existing_files(config["identityfile"])
    return Destination(
        hostname=hostname,
        port=port,
        user=config["user"][0],
        identity_files=[ssh.identity_file] if ssh.identity_file else identity_files,
        is_direct=not (config["proxycommand"] or config["proxyjump"]),
        key_name=next(iter(config["hostkeyalias"]), known_hosts_name(hostname, port)),
        known_hosts=[ssh.known_hosts] if ssh.known_hosts else known_hosts,
        login=["ssh", *options, host],
        jumps=[jump for listed in config["proxyjump"] for jump in listed.split(",")],
    )


def _options(ssh: Ssh, through: Sequence[str]) -> list[str]:
    """Turn the cluster file's `ssh` keys and a list of jump hosts into options for ssh."""
    values = {
        "-J": ",".join(through),
        "-F": ssh.config or _config_under_changed_home(),
        "-l": ssh.user,
        "-p": ssh.port,
        "-i": ssh.identity_file,
        "-o": f'UserKnownHostsFile="{ssh.known_hosts}"' if ssh.known_hosts else None,
    }
    options = []
    for option, value in values.items():
        if value:
            options += [option, str(value)]
    return options


def _config_under_changed_home() -> str | None:
    """Return $HOME/.ssh/config if it exists and $HOME is not the account's home, and else None.

    OpenSSH ignores $HOME, but people who set that variable expect its config to be used.
    """
    with contextlib.suppress(KeyError):
        if os.path.expanduser("~") == pwd.getpwuid(os.getuid()).pw_dir:
            return None
    path = os.path.expanduser("~/.ssh/config")
    return path if os.path.exists(path) else None


def _resolve_with_paramiko(host: str, ssh: Ssh) -> Destination:
    local_user = user_name()  # Paramiko needs a user name to read the config.
    path = ssh.config or os.path.expanduser("~/.ssh/config")
    parsed = paramiko.SSHConfig.from_path(path) if os.path.isfile(path) else paramiko.SSHConfig()
    config = parsed.lookup(host)
    if "proxyjump" in config or "proxycommand" in config:
        raise no_account_error(host, "it is behind a jump host")
    hostname = config["hostname"]
    port = ssh.port or int(config.get("port", 22))
    keys = [ssh.identity_file] if ssh.identity_file else config.get("identityfile", _DEFAULT_KEYS)
    user_files = config.get("userknownhostsfile", "~/.ssh/known_hosts").split()
    known_hosts = [ssh.known_hosts] if ssh.known_hosts else [*user_files, _SYSTEM_KNOWN_HOSTS]
    return Destination(
        hostname=hostname,
        port=port,
        user=ssh.user or config.get("user", local_user),
        identity_files=_existing_files(keys),
        is_direct=True,
        key_name=config.get("hostkeyalias", known_hosts_name(hostname, port)),
        known_hosts=[os.path.expanduser(file) for file in known_hosts],
        login=["ssh", host],
        jumps=[],
    )


def _existing_files(paths: Iterable[str]) -> list[str]:
    return [path for path in map(os.path.expanduser, paths) if os.path.exists(path)]


def no_account_error(host: str, why: str) -> UnreachableError:
    """Return the error for a host that needs OpenSSH, when this uid is not in /etc/passwd."""
    message = f"{host}: {why}, and OpenSSH does not run for uid {os.getuid()}, which has no account"
    remedy = (
        "Give ssh.user, ssh.identity_file and ssh.known_hosts in the cluster file, "
        "or add that uid to /etc/passwd."
    )
    return UnreachableError.of("ssh-login", message, remedy)


def jump_hosts(destination: Destination, ssh: Ssh) -> Iterator[Destination]:
    """Yield the login settings of each jump host on the way to the destination, nearest first."""
    for index, jump in enumerate(destination.jumps):
        name = f"ssh://{jump}" if ":" in jump and "//" not in jump else jump
        # Of the options that ssh is given, it passes only the config file on to jump hosts.
        yield resolve(name, Ssh(config=ssh.config), destination.jumps[:index])


def batch_command(destination: Destination, *, strict: bool) -> list[str]:
    """Return an ssh command that never prompts. With `strict`, it accepts no new host key."""
    options = [
        "BatchMode=yes",
        "ConnectTimeout=15",
        "ServerAliveInterval=5",
        "RemoteCommand=none",
        "ClearAllForwardings=yes",
    ]
    if strict:
        options.append("StrictHostKeyChecking=yes")
    words = [word for option in options for word in ("-o", option)]
    return ["ssh", "-T", *words, *destination.login[1:]]


def try_login(command: list[str]) -> str:
    """Log in with this ssh command. Return ssh's error output, or "" if the login works."""
    try:
        result = subprocess.run(
            [*command, "true"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        return "timed out"
    if not result.returncode:
        return ""
    return result.stderr.strip() or f"exit status {result.returncode}"


def known_hosts_name(hostname: str, port: int) -> str:
    """Return the name under which known_hosts lists the SSH server at this host and port."""
    return hostname if port == 22 else f"[{hostname}]:{port}"


def trusted_keys(destination: Destination) -> list[tuple[str, str]]:
    """Return the type and the base64 text of each key that known_hosts trusts for the host."""
    if not has_account():
        return _trusted_keys_from_paramiko(destination)
    # Like ssh, fall back on an entry that has no port.
    for name in dict.fromkeys([destination.key_name, destination.hostname]):
        if rows := _known_hosts_rows(name, destination.known_hosts):
            revoked = {row[3] for row in rows if row[0] == "@revoked"}
            keys = [(row[1], row[2]) for row in rows if not row[0].startswith("@")]
            return [(key_type, text) for key_type, text in keys if text not in revoked]
    return []


def _known_hosts_rows(name: str, paths: Sequence[str]) -> list[list[str]]:
    """Return the words of each line in these known_hosts files that matches the name."""
    lines = []
    for path in filter(os.path.isfile, paths):
        lines += _run(name, ["ssh-keygen", "-F", name, "-f", path], ok=(0, 1)).splitlines()
    return [line.split() for line in lines if not line.startswith("#")]


def _trusted_keys_from_paramiko(destination: Destination) -> list[tuple[str, str]]:
    host_keys = paramiko.HostKeys()
    for path in filter(os.path.isfile, destination.known_hosts):
        try:
            host_keys.load(path)
        except (OSError, InvalidHostKey) as error:  # A line such as @revoked must not be skipped.
            why = f"{path} needs OpenSSH to read it"
            raise no_account_error(destination.hostname, why) from error
    keys = host_keys.lookup(destination.key_name) or host_keys.lookup(destination.hostname)
    return [(key_type, key.get_base64()) for key_type, key in keys.items()] if keys else []


def _run(host: str, argv: list[str], ok: tuple[int, ...]) -> str:
    """Run an OpenSSH program here and return its output. `ok` are the exit codes to accept."""
    try:
        result = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        message = f"{host}: cannot run {argv[0]}: {error}"
        raise UnreachableError.of("ssh-config", message, "Install the OpenSSH client.") from None
    if result.returncode not in ok:
        message = f"{host}: {result.stderr.strip()}"
        raise UnreachableError.of("ssh-config", message, f"Check that `{shlex.join(argv)}` works.")
    return result.stdout
