"""Tokens and keys, which reach the servers and nothing that orch prints or files."""

import json
import re
from collections.abc import Iterable

from orchestrator.plan.model import Plan
from orchestrator.plan.settings import Key, show_value

MASK = "<secret>"

_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|CREDENTIAL|(^|_)(?<!PER_)(TOKEN|API_?KEYS?|KEY|AUTH|PAT)$"
)
_SHORTEST = 6  # anything shorter is a switch, and masking it would garble other text


def is_secret(key: Key, text: str) -> bool:
    is_named_so = _SECRET_NAME.search(key.name.upper().replace("-", "_"))
    return bool(is_named_so) and len(text) >= _SHORTEST


def secrets_of(plan: Plan) -> set[str]:
    return {
        text
        for settings in plan.settings.values()
        for setting in settings
        for text in (
            *([show_value(setting.value)] if setting.value else []),
            *(old.written for old in setting.overrode),
        )
        if is_secret(setting.key, text)
    } - {show_value(None)}


def mask(data: bytes, secrets: Iterable[str]) -> bytes:
    for secret in sorted(secrets, key=len, reverse=True):
        for spelling in (json.dumps(secret, ensure_ascii=False)[1:-1], secret):
            data = data.replace(spelling.encode(), MASK.encode())
    return data
