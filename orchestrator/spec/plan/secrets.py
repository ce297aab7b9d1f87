"""Keeps secrets out of what orch prints and stores.

In a plan a secret is hidden where it stands. Only text that orch did not build from settings, such
as a log or a message, is searched for it.
"""

import functools
import hashlib
import json
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, AnyStr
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

# Anything shorter stands in every log by chance.
_SHORTEST_CREDENTIAL, _SHORTEST_VALUE = 4, 6
_SHORTEST_LINE = 16  # of a secret with several lines, which a log may show one at a time
_LONGEST_COUNT = 9  # digits
_HASHING_ROUNDS = 100_000


def secrets_of(plan: Plan) -> dict[str, str]:
    """Gives the texts to look for in a server's output, each with a variable that stands for it.

    A value from `!env` is left out if it is a small number, or if the plan shows it anyway.
    """
    marker = PlanMarker(plan)
    variables = {secret: name for name, secret in marker.secrets.items()}
    texts = [text for text in marker.credentials if len(text) >= _SHORTEST_CREDENTIAL]
    if others := [x for x in variables if x not in marker.credentials and _can_be_told_apart(x)]:
        samples = {process.owner: process for process in plan.processes}.values()
        shown = "\n".join(_text_of(marker.process(process)) for process in samples)
        texts += [text for text in others if not _pattern((text,)).search(shown)]
    lines = [line.strip() for text in texts if "\n" in text for line in text.splitlines()]
    texts += [line for line in lines if len(line) >= _SHORTEST_LINE]
    return {text: variables.get(text, "SECRET") for text in sorted(texts)}


def _can_be_told_apart(value: str) -> bool:
    is_number = re.fullmatch(rf"\d{{1,{_LONGEST_COUNT}}}|[\d,]*[.,][\d.,]*", value)
    return len(value) >= _SHORTEST_VALUE and not is_number


def _text_of(process: Process) -> str:
    words = [process.owner, process.host, *process.argv, *process.env.values()]
    return mask_marks(" ".join(words).replace("/", " /") + " " + " ".join(words))


def mask(data: AnyStr, secrets: Iterable[str]) -> AnyStr:
    """Hides every secret in a log, or in other text that orch did not write."""
    if not (texts := tuple(filter(None, secrets))):
        return data
    if isinstance(data, str):
        return _pattern(texts).sub(MASK, data)
    text = _pattern(texts).sub(MASK, data.decode(errors="surrogateescape"))
    return text.encode(errors="surrogateescape")


@functools.lru_cache(maxsize=64)
def _pattern(secrets: tuple[str, ...]) -> re.Pattern[str]:
    """Matches each secret. One that is a plain word, number or path matches only as a whole."""
    patterns = {MASK: re.escape(MASK)}
    for secret in secrets:
        for spelling in _spellings(secret):
            text = re.escape(spelling)
            whole_word = rf"{text}(?<![\w-]{text})(?![\w-])"
            patterns[spelling] = text if distinctive_secrets([secret]) else whole_word
    return re.compile("|".join(patterns[text] for text in sorted(patterns, key=len, reverse=True)))


def _spellings(secret: str) -> set[str]:
    """A program may print it as it is, or quoted for JSON, Python, a shell or a URL."""
    as_json = {json.dumps(secret, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False)}
    quoted = {secret, repr(secret)[1:-1], repr(secret + '"')[1:-2], *as_json}
    twice = {spelling for text in quoted for spelling in (json.dumps(text), repr(text))}
    in_url = quote(secret, safe="", errors="replace")
    return quoted | {text[1:-1] for text in twice} | {in_url, shlex.quote(secret).strip("'")} - {""}


def mask_stream(pieces: Iterable[bytes], secrets: Collection[str]) -> Iterator[bytes]:
    """The end of each piece is held back, since a secret may go on in the next one."""
    lengths = (len(text.encode(errors="replace")) for s in secrets for text in _spellings(s))
    held, reach = b"", max(lengths, default=0)
    for piece in pieces:
        text = mask(held + piece, secrets)
        cut = max(len(text) - reach, 0)
        yield text[:cut]
        held = text[cut:]
    yield held


def mask_message(plan: Plan, message: str) -> str:
    """Hides the plan's secrets in a sentence. A short one is hidden if its setting is named."""
    secrets, words = list(distinctive_secrets(secrets_of(plan))), f"_{variable_for(message)}_"
    for given in plan.from_env:
        if f"_{variable_for(given.name.split()[-1]).strip('_')}_" in words:
            secrets += [given.value.text, *given.value.values.values()]
    for settings in plan.settings.values():
        for setting in settings:
            if is_secret_name(setting.key.name) and variable_for(setting.key.name) in words:
                marker = Marker()
                marker.in_text(setting.key.name, show_value(setting.value))
                secrets += marker.credentials
    return mask(_without_cut_secrets(message, secrets), secrets)


def _without_cut_secrets(message: str, secrets: Iterable[str]) -> str:
    """A message may quote only the start of a long value."""
    for secret in distinctive_secrets(secrets):
        start = message.find(secret[:_SHORTEST_LINE])
        if len(secret) > _SHORTEST_LINE and start >= 0 and secret not in message:
            pairs = enumerate(zip(secret, message[start:], strict=False))
            length = next((n for n, (ours, said) in pairs if ours != said), len(message) - start)
            if message[start + length :].startswith("...") or start + length == len(message):
                message = message[:start] + MASK + message[start + length :]
    return message


def mask_diagnostics(plan: Plan, diagnostics: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
    diagnostics = tuple(diagnostics)
    if not (diagnostics and PlanMarker(plan).secrets):
        return diagnostics

    def shown(diagnostic: Diagnostic) -> Diagnostic:
        key = diagnostic.origin.key if diagnostic.origin else ""
        text = MARK.join([variable_for(key), diagnostic.message, diagnostic.remedy])
        _, message, remedy = mask_message(plan, text).split(MARK, 2)
        return replace(diagnostic, message=message, remedy=remedy)

    return tuple(map(shown, diagnostics))


def mask_sweep(sweep: Sweep, secrets: Collection[str]) -> Sweep:
    words = Marker(copied=distinctive_secrets(secrets)).in_words(sweep.aiperf_args)
    shown = [MASK if word in secrets else mask_marks(word) for word in words]
    return sweep.model_copy(update={"aiperf_args": shown})


def is_masked_form(shown: Sequence[str], words: Sequence[str]) -> bool:
    """Whether masking some parts of these words could have given the `shown` ones."""
    patterns = [
        "(?s:.*)" if word == MASK else r"\S*".join(map(re.escape, word.split(MASK)))
        for word in shown
    ]
    return len(shown) == len(words) and all(map(re.fullmatch, patterns, words))


def secrets_in_sweep(sweep: Sweep) -> list[str]:
    """Gives the texts to look for in aiperf's output. A sweep may differ from its plan's."""
    marker = Marker()
    marker.in_words(sweep.aiperf_args)
    read = [word for word in sweep.aiperf_args if isinstance(word, FromEnv)]
    values = (value for word in read for value in word.values.values())
    return [*marker.credentials, *filter(_can_be_told_apart, values)]


def mask_plan(plan: Plan) -> Plan:
    """The plan as it may be shown or stored."""
    marker = PlanMarker(plan)
    if not marker.secrets:
        return plan
    shown = _with_masks(marker.plan())
    fingerprints = _fingerprints(plan, shown) if plan.from_env else plan.fingerprints
    diagnostics = mask_diagnostics(plan, plan.diagnostics)
    return replace(shown, diagnostics=diagnostics, fingerprints=fingerprints)


def _with_masks(marked: Plan) -> Plan:
    def texts(values: dict[str, str]) -> dict[str, str]:
        return {name: mask_marks(text) for name, text in values.items()}

    def setting(old: Setting) -> Setting:
        value: Any = old.value
        if isinstance(value, str | tuple):
            value = mask_marks(value) if isinstance(value, str) else tuple(map(mask_marks, value))
        return replace(
            old,
            value=value,
            formula=mask_marks(old.formula),
            worked=mask_marks(old.worked),
            overrode=tuple(replace(x, written=mask_marks(x.written)) for x in old.overrode),
        )

    def settings(old: Sequence[Setting]) -> tuple[Setting, ...]:
        return tuple(map(setting, old))

    def process(old: Process) -> Process:
        argv, setup = tuple(map(mask_marks, old.argv)), mask_marks(old.setup)
        return replace(old, env=texts(old.env), argv=argv, files=texts(old.files), setup=setup)

    aiperf_args = list(map(mask_marks, marked.sweep.aiperf_args))
    return replace(
        marked,
        api_key=marked.api_key and mask_marks(marked.api_key),
        groups=tuple(replace(group, settings=settings(group.settings)) for group in marked.groups),
        router_settings=settings(marked.router_settings),
        service_settings={name: settings(old) for name, old in marked.service_settings.items()},
        processes=tuple(map(process, marked.processes)),
        sweep=marked.sweep.model_copy(update={"aiperf_args": aiperf_args}),
        container_options=marked.container_options and texts(marked.container_options),
    )


def _fingerprints(plan: Plan, shown: Plan) -> dict[str, str]:
    """Fingerprints each masked value that may change what runs, which a credential does not."""
    credentials = map(_with_only_credentials_hidden, plan.from_env)
    open_plan = _with_masks(PlanMarker(plan, filter(None, credentials)).plan())
    texts = _comparable_texts(shown)
    return {
        place: fingerprint(text)
        for place, text in _comparable_texts(open_plan).items()
        if text != texts[place]
    }


def _with_only_credentials_hidden(given: EnvSetting) -> EnvSetting | None:
    values = given.value.values
    if not (hidden := {name: value for name, value in values.items() if is_secret_name(name)}):
        return None
    template = fill_template(
        given.value.template.replace("$${", "$$${"),
        lambda name: f"${{{name}}}" if name in hidden else values[name].replace("${", "$${"),
    )
    return replace(given, value=EnvValue(given.value.text, template, hidden))


def _comparable_texts(plan: Plan) -> dict[str, str]:
    """Gives each text that can hold a secret, by the role and the name that `diff` gives it."""
    texts = {f"deployment {key}": text for key, text in (plan.container_options or {}).items()}
    for process in plan.processes:
        texts[f"{process.owner} setup"] = process.setup
        texts[f"{process.owner} wrapper"] = " ".join(process.argv[: process.wrapped])
        for name in process.env.keys() & plan.worker_variables:
            texts[f"{process.owner} {name}"] = plan.without_service_addresses(process.env[name])
    for owner, settings in plan.settings.items():
        texts |= {f"{owner} {setting.key}": show_value(setting.value) for setting in settings}
    return texts


@functools.lru_cache(maxsize=256)
def fingerprint(text: str) -> str:
    """Gives 16 bits of a slow hash: enough to notice a change, and too few to confirm a guess."""
    data = text.encode(errors="replace")
    return hashlib.pbkdf2_hmac("sha256", data, b"orch", _HASHING_ROUNDS, 2).hex()
