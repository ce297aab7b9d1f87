"""Asks OpenSSH what the user's ssh_config and known hosts say about a host.

Fabric's own reader ignores Include and fails on common Match lines, and Paramiko's knows no
wildcards in known_hosts.
"""

import contextlib
import os
import pwd
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import paramiko
from paramiko.hostkeys import InvalidHostKey

from orchestrator.deploy.allocations.base import UnreachableError
from orchestrator.spec.account import has_account, user_name
from orchestrator.spec.schema.cluster import Ssh

_SITES_KNOWN_HOSTS = "/etc/ssh/ssh_known_hosts"


@dataclass(frozen=True)
class Destination:
    hostname: str
    port: int
    user: str
    identity_files: list[str]
    is_direct: bool  # with no jump host or proxy
    key_name: str  # what the host is called in known_hosts
    known_hosts: list[str]
    login: list[str]  # the ssh command that reaches it in the same way
    jumps: list[str]  # as ProxyJump lists them


def resolve(host: str, ssh: Ssh, through: Sequence[str] = ()) -> Destination:
    if not has_account():
        return _resolved_without_openssh(host, ssh)
    given = {
        "-J": ",".join(through),
        "-F": ssh.config or _config_in_other_home(),
        "-l": ssh.user,
        "-p": ssh.port,
        "-i": ssh.identity_file,
    }
    options = [word for option, value in given.items() if value for word in (option, str(value))]
    options += ["-o", f'UserKnownHostsFile="{ssh.known_hosts}"'] if ssh.known_hosts else []
    config: dict[str, list[str]] = defaultdict(list)
    for line in _run(host, ["ssh", "-G", *options, "--", host], ok=(0,)).splitlines():
        key, _, value = line.partition(" ")
        config[key].append(value)
    hostname, port = config["hostname"][0], int(config["port"][0])
    identities = filter(os.path.exists, map(os.path.expanduser, config["identityfile"]))
    known_hosts = " ".join(config["userknownhostsfile"] + config["globalknownhostsfile"]).split()
    return Destination(
        hostname=hostname,
        port=port,
        user=config["user"][0],
        identity_files=[ssh.identity_file] if ssh.identity_file else list(identities),
        is_direct=not (config["proxycommand"] or config["proxyjump"]),
        key_name=next(iter(config["hostkeyalias"]), key_name(hostname, port)),
        known_hosts=[ssh.known_hosts]
        if ssh.known_hosts
        else list(map(os.path.expanduser, known_hosts)),
        login=["ssh", *options, host],
        jumps=[jump for listed in config["proxyjump"] for jump in listed.split(",")],
    )


def _resolved_without_openssh(host: str, ssh: Ssh) -> Destination:
    """Reads ssh_config with Paramiko, as OpenSSH does not run for a uid with no passwd entry."""
    own_name = user_name()  # Paramiko needs one to read its config.
    path = ssh.config or os.path.expanduser("~/.ssh/config")
    parsed = paramiko.SSHConfig.from_path(path) if os.path.isfile(path) else paramiko.SSHConfig()
    config = parsed.lookup(host)
    if "proxyjump" in config or "proxycommand" in config:
        raise no_account(host, "it is behind a jump host")
    hostname, port = config["hostname"], ssh.port or int(config.get("port", 22))
    usual_keys = [f"~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ed25519")]
    keys = [ssh.identity_file] if ssh.identity_file else config.get("identityfile", usual_keys)
    known_hosts = config.get("userknownhostsfile", "~/.ssh/known_hosts").split()
    known_hosts = [ssh.known_hosts] if ssh.known_hosts else [*known_hosts, _SITES_KNOWN_HOSTS]
    return Destination(
        hostname=hostname,
        port=port,
        user=ssh.user or config.get("user", own_name),
        identity_files=list(filter(os.path.exists, map(os.path.expanduser, keys))),
        is_direct=True,
        key_name=config.get("hostkeyalias", key_name(hostname, port)),
        known_hosts=list(map(os.path.expanduser, known_hosts)),
        login=["ssh", host],
        jumps=[],
    )


def no_account(host: str, why: str) -> UnreachableError:
    message = f"{host}: {why}, and OpenSSH does not run for uid {os.getuid()}, which has no account"
    remedy = (
        "Give ssh.user, ssh.identity_file and ssh.known_hosts in the cluster file, "
        "or add that uid to /etc/passwd."
    )
    return UnreachableError.of("ssh-login", message, remedy)


def jump_hosts(destination: Destination, ssh: Ssh) -> Iterator[Destination]:
    """Of the options that ssh is given, it passes only the config file on to them."""
    for place, jump in enumerate(destination.jumps):
        name = f"ssh://{jump}" if ":" in jump and "//" not in jump else jump
        yield resolve(name, Ssh(config=ssh.config), destination.jumps[:place])


def _config_in_other_home() -> str | None:
    """OpenSSH looks in the account's home, and people who set $HOME mean the other."""
    path = os.path.expanduser("~/.ssh/config")
    with contextlib.suppress(KeyError):
        if os.path.expanduser("~") == pwd.getpwuid(os.getuid()).pw_dir:
            return None
    return path if os.path.exists(path) else None


def unattended(destination: Destination, *, strict: bool) -> list[str]:
    """The ssh command that never prompts. With `strict`, it accepts no new host key either."""
    options = ["BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5", "RemoteCommand=none"]
    options += ["ClearAllForwardings=yes", *(["StrictHostKeyChecking=yes"] if strict else [])]
    return [
        "ssh",
        "-T",
        *(word for option in options for word in ("-o", option)),
        *destination.login[1:],
    ]


def refusal(command: list[str]) -> str:
    """What ssh says if it cannot log in, or ""."""
    try:
        done = subprocess.run(
            [*command, "true"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        return "timed out"
    return (done.stderr.strip() or f"exit status {done.returncode}") if done.returncode else ""


def key_name(hostname: str, port: int) -> str:
    return hostname if port == 22 else f"[{hostname}]:{port}"


def known_keys(destination: Destination) -> list[tuple[str, str]]:
    """The type and base64 text of each key that is trusted for the host."""
    if not has_account():
        return _keys_without_openssh(destination)
    # Like ssh, fall back on an entry that has no port.
    for name in dict.fromkeys([destination.key_name, destination.hostname]):
        rows = [
            line.split()
            for path in filter(os.path.isfile, destination.known_hosts)
            for line in _run(name, ["ssh-keygen", "-F", name, "-f", path], ok=(0, 1)).splitlines()
            if not line.startswith("#")
        ]
        revoked = {row[3] for row in rows if row[0] == "@revoked"}
        if rows:
            return [(r[1], r[2]) for r in rows if not r[0].startswith("@") and r[2] not in revoked]
    return []


def _keys_without_openssh(destination: Destination) -> list[tuple[str, str]]:
    known = paramiko.HostKeys()
    for path in filter(os.path.isfile, destination.known_hosts):
        try:
            known.load(path)
        except (OSError, InvalidHostKey) as error:  # A line such as @revoked must not be skipped.
            raise no_account(destination.hostname, f"{path} needs OpenSSH to read it") from error
    keys = known.lookup(destination.key_name) or known.lookup(destination.hostname)
    return [(kind, key.get_base64()) for kind, key in keys.items()] if keys else []


def _run(host: str, argv: list[str], ok: tuple[int, ...]) -> str:
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        message, remedy = f"{host}: cannot run {argv[0]}: {error}", "Install the OpenSSH client."
        raise UnreachableError.of("ssh-config", message, remedy) from None
    if done.returncode not in ok:
        message = f"{host}: {done.stderr.strip()}"
        raise UnreachableError.of("ssh-config", message, f"Check that `{shlex.join(argv)}` works.")
    return done.stdout
