"""Asks OpenSSH what the user's ssh_config and known hosts say about a host.

Fabric's own reader ignores Include and fails on common Match lines, and Paramiko's knows no
wildcards in known_hosts.
"""

import os
import shlex
import subprocess
from collections import defaultdict
from dataclasses import dataclass

from orchestrator.config.cluster import Ssh
from orchestrator.transport.base import UnreachableError


@dataclass(frozen=True)
class Destination:
    hostname: str
    port: int
    user: str
    identity_files: list[str]
    proxy_command: str | None
    key_name: str  # what the host is called in known_hosts
    known_hosts: list[str]
    login: str  # the ssh command that reaches it in the same way


def resolve(host: str, ssh: Ssh) -> Destination:
    options = [
        *(["-l", ssh.user] if ssh.user else []),
        *(["-p", str(ssh.port)] if ssh.port else []),
    ]
    config: dict[str, list[str]] = defaultdict(list)
    for line in _run(host, ["ssh", "-G", *options, "--", host], ok=(0,)).splitlines():
        key, _, value = line.partition(" ")
        config[key].append(value)
    hostname, port, user = config["hostname"][0], int(config["port"][0]), config["user"][0]

    def expand(text: str) -> str:
        tokens = {"h": hostname, "p": port, "r": user, "n": host, "d": os.path.expanduser("~")}
        for token, value in tokens.items():
            text = text.replace(f"%{token}", str(value))
        return os.path.expanduser(text)

    proxy = next(map(expand, config["proxycommand"]), None)
    if jumps := config["proxyjump"]:
        *earlier, last = jumps[0].split(",")
        through = ["-J", ",".join(earlier)] if earlier else []
        proxy = shlex.join(["ssh", *through, "-W", f"{hostname}:{port}", f"ssh://{last}"])

    identities = [path for path in map(expand, config["identityfile"]) if os.path.exists(path)]
    known_hosts = " ".join(config["userknownhostsfile"] + config["globalknownhostsfile"]).split()
    if ssh.identity_file:
        identities = [ssh.identity_file]
        options += ["-i", ssh.identity_file]
    if ssh.known_hosts:
        options += ["-o", f'UserKnownHostsFile="{ssh.known_hosts}"']
    return Destination(
        hostname=hostname,
        port=port,
        user=user,
        identity_files=identities,
        proxy_command=proxy,
        key_name=next(iter(config["hostkeyalias"]), key_name(hostname, port)),
        known_hosts=[ssh.known_hosts] if ssh.known_hosts else list(map(expand, known_hosts)),
        login=shlex.join(["ssh", *options, host]),
    )


def key_name(hostname: str, port: int) -> str:
    return hostname if port == 22 else f"[{hostname}]:{port}"


def known_keys(destination: Destination) -> list[tuple[str, str]]:
    """The type and base64 text of each key that is trusted for the host."""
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
