"""Masks secrets in what orch prints and stores.

In a plan, each secret is masked at the place where it stands. Only text that orch did not build
from settings, such as a log or a message, is searched for secrets.
"""

import functools
import hashlib
import json
import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import AnyStr
from urllib.parse import quote

from orchestrator.spec.diagnostics import Diagnostic
from orchestrator.spec.plan.marking import PlanMarker
from orchestrator.spec.plan.model import Plan, Process
from orchestrator.spec.plan.settings import Setting, show_value
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.secrets.environment import FromEnv, fill_template
from orchestrator.spec.secrets.marks import EnvSetting, EnvValue, Marker, mask_marks
from orchestrator.spec.secrets.recognition import (
    MARK,
    MASK,
    distinctive_secrets,
    is_secret_name,
    variable_for,
)

# A shorter secret is not searched for, since it would stand in every log by chance.
_SHORTEST_CREDENTIAL = 4
_SHORTEST_VALUE = 6
_SHORTEST_LINE = 16  # for one line of a secret that has several, which a log may show alone
_LONGEST_COUNT = 9  # A number with up to this many digits is taken for an ordinary count.
_HASHING_ROUNDS = 100_000


def secrets_of(plan: Plan) -> dict[str, str]:
    """Return the secrets to search for in the servers' output, each with its variable's name.

    A value from `!env` is left out if it is short or a small number, or if the plan shows the same
    text elsewhere anyway.
    """
    marker = PlanMarker(plan)
    variables = {secret: name for name, secret in marker.secrets.items()}
    texts = [text for text in marker.credentials if len(text) >= _SHORTEST_CREDENTIAL]
    others = [text for text in variables if text not in marker.credentials and _is_searchable(text)]
    if others:
        samples = {process.owner: process for process in plan.processes}.values()
        shown = "\n".join(_visible_text(marker.process(process)) for process in samples)
        texts += [text for text in others if not _pattern((text,)).search(shown)]
    lines = [line.strip() for text in texts if "\n" in text for line in text.splitlines()]
    texts += [line for line in lines if len(line) >= _SHORTEST_LINE]
    return {text: variables.get(text, "SECRET") for text in sorted(texts)}


def _is_searchable(value: str) -> bool:
    """Return whether a value is unusual enough that it would not stand in a log by chance."""
    is_number = re.fullmatch(rf"\d{{1,{_LONGEST_COUNT}}}|[\d,]*[.,][\d.,]*", value)
    return len(value) >= _SHORTEST_VALUE and not is_number


def _visible_text(marked: Process) -> str:
    """Return a process's role, host, argv and variables' values as one text, with secrets masked.

    The text is given twice, once with its paths split at each slash, so that their parts are words.
    """
    text = " ".join([marked.owner, marked.host, *marked.argv, *marked.env.values()])
    return mask_marks(text.replace("/", " /") + " " + text)


def mask(data: AnyStr, secrets: Iterable[str]) -> AnyStr:
    """Replace these secrets with "<secret>" in a log, or in other text that orch did not write."""
    texts = tuple(filter(None, secrets))
    if not texts:
        return data
    if isinstance(data, str):
        return _pattern(texts).sub(MASK, data)
    text = _pattern(texts).sub(MASK, data.decode(errors="surrogateescape"))
    return text.encode(errors="surrogateescape")


@functools.lru_cache(maxsize=64)
def _pattern(secrets: tuple[str, ...]) -> re.Pattern[str]:
    """Compile a pattern that matches any spelling of any of the secrets.

    A secret that is an ordinary word, number or path matches only as a whole word.
    """
    patterns = {MASK: re.escape(MASK)}
    for secret in secrets:
        for spelling in _spellings(secret):
            text = re.escape(spelling)
            whole_word = rf"{text}(?<![\w-]{text})(?![\w-])"
            patterns[spelling] = text if distinctive_secrets([secret]) else whole_word
    return re.compile("|".join(patterns[text] for text in sorted(patterns, key=len, reverse=True)))


def _spellings(secret: str) -> set[str]:
    """Return how a program may print a secret: plain, or quoted for JSON, Python, sh or URLs."""
    as_json = {json.dumps(secret, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False)}
    quoted = {secret, repr(secret)[1:-1], repr(secret + '"')[1:-2], *as_json}
    twice = {spelling for text in quoted for spelling in (json.dumps(text), repr(text))}
    in_url = quote(secret, safe="", errors="replace")
    return quoted | {text[1:-1] for text in twice} | {in_url, shlex.quote(secret).strip("'")} - {""}


def mask_stream(pieces: Iterable[bytes], secrets: Collection[str]) -> Iterator[bytes]:
    """Mask the secrets in a stream of bytes, even where one is split between two pieces."""
    spellings = (spelling for secret in secrets for spelling in _spellings(secret))
    longest = max((len(spelling.encode(errors="replace")) for spelling in spellings), default=0)
    held_back = b""  # the end of the last piece, which may be the start of a secret
    for piece in pieces:
        text = mask(held_back + piece, secrets)
        cut = max(len(text) - longest, 0)
        yield text[:cut]
        held_back = text[cut:]
    yield held_back


def mask_message(plan: Plan, message: str) -> str:
    """Mask the plan's secrets in a message to the user.

    A short or ordinary secret is masked only if the message names the setting that has it.
    """
    secrets = list(distinctive_secrets(secrets_of(plan)))
    words = f"_{variable_for(message)}_"  # the message in capitals, with "_" between its words
    for env_setting in plan.from_env:
        name = variable_for(env_setting.name.split()[-1]).strip("_")
        if f"_{name}_" in words:
            secrets += [env_setting.value.text, *env_setting.value.values.values()]
    for settings in plan.settings.values():
        for setting in settings:
            if is_secret_name(setting.key.name) and variable_for(setting.key.name) in words:
                marker = Marker()
                marker.in_text(setting.key.name, show_value(setting.value))
                secrets += marker.credentials
    return mask(_mask_truncated_secrets(message, secrets), secrets)


def _mask_truncated_secrets(message: str, secrets: Iterable[str]) -> str:
    """Mask the start of a long secret, where the message cuts it off with "..." or by ending."""
    for secret in distinctive_secrets(secrets):
        start = message.find(secret[:_SHORTEST_LINE])
        if len(secret) > _SHORTEST_LINE and start >= 0 and secret not in message:
            end = start + len(os.path.commonprefix([secret, message[start:]]))  # noqa: RUF071
            if message[end:].startswith("...") or end == len(message):
                message = message[:start] + MASK + message[end:]
    return message


def mask_diagnostics(plan: Plan, diagnostics: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
    """Mask the plan's secrets in the messages and remedies of these diagnostics."""
    diagnostics = tuple(diagnostics)
    if not (diagnostics and PlanMarker(plan).secrets):
        return diagnostics

    def mask_one(diagnostic: Diagnostic) -> Diagnostic:
        # The origin's key joins the text, since it names the setting that the message is about.
        key = diagnostic.origin.key if diagnostic.origin else ""
        text = MARK.join([variable_for(key), diagnostic.message, diagnostic.remedy])
        _, message, remedy = mask_message(plan, text).split(MARK, 2)
        return replace(diagnostic, message=message, remedy=remedy)

    return tuple(map(mask_one, diagnostics))


def mask_sweep(sweep: Sweep, secrets: Collection[str]) -> Sweep:
    """Return the sweep with these secrets, and any credential, masked in its `aiperf_args`."""
    words = Marker(copied=distinctive_secrets(secrets)).in_words(sweep.aiperf_args)
    shown = [MASK if word in secrets else mask_marks(word) for word in words]
    return sweep.model_copy(update={"aiperf_args": shown})


def is_masked_form(shown: Sequence[str], words: Sequence[str]) -> bool:
    """Return whether masking some parts of `words` could have resulted in `shown`."""
    patterns = [
        "(?s:.*)" if word == MASK else r"\S*".join(map(re.escape, word.split(MASK)))
        for word in shown
    ]
    return len(shown) == len(words) and all(map(re.fullmatch, patterns, words))


def secrets_in_sweep(sweep: Sweep) -> list[str]:
    """Return the secrets in the sweep's `aiperf_args`, to search for in aiperf's output.

    `secrets_of` does not cover them, since a sweep may differ from the one in the running plan.
    """
    marker = Marker()
    marker.in_words(sweep.aiperf_args)
    from_env = [word for word in sweep.aiperf_args if isinstance(word, FromEnv)]
    values = (value for word in from_env for value in word.values.values())
    return [*marker.credentials, *filter(_is_searchable, values)]


def mask_plan(plan: Plan) -> Plan:
    """Return the plan with each secret replaced by "<secret>", so it may be shown or stored."""
    marker = PlanMarker(plan)
    if not marker.secrets:
        return plan
    shown = _replace_marks(marker.plan())
    fingerprints = _fingerprints(plan, shown) if plan.from_env else plan.fingerprints
    diagnostics = mask_diagnostics(plan, plan.diagnostics)
    return replace(shown, diagnostics=diagnostics, fingerprints=fingerprints)


def _replace_marks(marked: Plan) -> Plan:
    """Return the plan with "<secret>" instead of each placeholder that stands for a secret."""

    def mask_values(values: dict[str, str]) -> dict[str, str]:
        return {name: mask_marks(text) for name, text in values.items()}

    def mask_setting(setting: Setting) -> Setting:
        value = setting.value
        if isinstance(value, str):
            value = mask_marks(value)
        elif isinstance(value, tuple):
            value = tuple(map(mask_marks, value))
        overrode = (replace(old, written=mask_marks(old.written)) for old in setting.overrode)
        return replace(
            setting,
            value=value,
            formula=mask_marks(setting.formula),
            worked=mask_marks(setting.worked),
            overrode=tuple(overrode),
        )

    def mask_settings(settings: Sequence[Setting]) -> tuple[Setting, ...]:
        return tuple(map(mask_setting, settings))

    def mask_process(process: Process) -> Process:
        return replace(
            process,
            env=mask_values(process.env),
            argv=tuple(map(mask_marks, process.argv)),
            files=mask_values(process.files),
            setup=mask_marks(process.setup),
        )

    aiperf_args = list(map(mask_marks, marked.sweep.aiperf_args))
    return replace(
        marked,
        api_key=marked.api_key and mask_marks(marked.api_key),
        groups=tuple(
            replace(group, settings=mask_settings(group.settings)) for group in marked.groups
        ),
        router_settings=mask_settings(marked.router_settings),
        service_settings={
            name: mask_settings(settings) for name, settings in marked.service_settings.items()
        },
        processes=tuple(map(mask_process, marked.processes)),
        sweep=marked.sweep.model_copy(update={"aiperf_args": aiperf_args}),
        container_options=marked.container_options and mask_values(marked.container_options),
    )


def _fingerprints(plan: Plan, masked: Plan) -> dict[str, str]:
    """Return a short hash of each value that `masked` hides and that is not just a credential.

    Such a value from `!env` may change what a run measures, so runs must be comparable by it.
    """
    credentials = filter(None, map(_keep_only_credentials, plan.from_env))
    only_credentials_masked = _replace_marks(PlanMarker(plan, credentials).plan())
    masked_texts = _comparable_texts(masked)
    return {
        place: fingerprint(text)
        for place, text in _comparable_texts(only_credentials_masked).items()
        if text != masked_texts[place]
    }


def _keep_only_credentials(setting: EnvSetting) -> EnvSetting | None:
    """Return the `!env` value with only its credentials left secret, or None if it has none."""
    values = setting.value.values
    credentials = {name: value for name, value in values.items() if is_secret_name(name)}
    if not credentials:
        return None
    template = fill_template(
        setting.value.template.replace("$${", "$$${"),
        lambda name: f"${{{name}}}" if name in credentials else values[name].replace("${", "$${"),
    )
    return replace(setting, value=EnvValue(setting.value.text, template, credentials))


def _comparable_texts(plan: Plan) -> dict[str, str]:
    """Return each text of the plan that may hold a secret, by "ROLE NAME" as `diff` names it."""
    texts = {f"deployment {key}": text for key, text in (plan.container_options or {}).items()}
    for process in plan.processes:
        texts[f"{process.owner} setup"] = process.setup
        texts[f"{process.owner} wrapper"] = " ".join(process.argv[: process.wrapped])
        if process.kind == "service":
            command = " ".join(plan.service_command(process))
            texts[f"{process.owner} command"] = plan.without_service_addresses(command)
        for name in process.env.keys() & plan.worker_variables:
            texts[f"{process.owner} {name}"] = plan.without_service_addresses(process.env[name])
    for owner, settings in plan.settings.items():
        texts |= {f"{owner} {setting.key}": show_value(setting.value) for setting in settings}
    return texts


@functools.lru_cache(maxsize=256)
def fingerprint(text: str) -> str:
    """Return 16 bits of a slow hash of the text, as hex digits.

    That is enough to notice a change, and too little to confirm a guess at a long secret.
    """
    data = text.encode(errors="replace")
    return hashlib.pbkdf2_hmac("sha256", data, b"orch", _HASHING_ROUNDS, 2).hex()
