"""Whose deployment a process on a node belongs to, as any other user can see it."""

import contextlib
import json
import socket
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from orchestrator.deploy.records import DeploymentRecord
from orchestrator.spec.account import user_name
from orchestrator.spec.plan import Process

_SHOWN_CHARACTERS = 200


class Tenant(NamedTuple):
    id: str
    deployment: str
    user: str
    address: str  # Several hosts may be one machine.

    def __str__(self) -> str:
        said = f"the deployment {self.deployment} of {self.user}"
        return "".join(filter(str.isprintable, said))[:_SHOWN_CHARACTERS]


def label_of(record: DeploymentRecord, process: Process) -> str:
    user = f"{user_name()}@{socket.gethostname()}"
    tenant = Tenant(record.id, record.key, user, process.address)
    return json.dumps(tenant)


def tenants_in(labels: Iterable[str], address: str) -> Iterator[Tenant]:
    for label in labels:
        with contextlib.suppress(msgspec.DecodeError):
            if (tenant := msgspec.json.decode(label, type=Tenant)).address == address:
                yield tenant
