"""Loads what is known of the messages that engines and their libraries print."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from orchestrator.adapters.engines import ENGINES

# A process failed by itself ("fatal") or because another had ("casualty"). After a "transfer"
# failure it may live on. A "hang" is a line that is normal unless the log gets no further.
# "child" is an engine's report that one of its child processes died. If its pattern captures the
# group `signal`, the cause and the remedy are those of that signal.
Kind = Literal["fatal", "casualty", "transfer", "hang", "child"]


@dataclass(frozen=True)
class Signature:
    """A message whose meaning is known. Its texts may use the pattern's named groups, as $name."""

    code: str
    pattern: str
    kind: Kind = "fatal"
    cause: str = ""  # empty if the message proves none
    remedy: str | dict[str, str] = ""  # a map is by engine, with "any" for the rest
    near: str = ""  # a pattern that the lines around the message must match too
    launch: str = ""  # a pattern that the process's env and command must match too
    may_be_effect: bool = False  # so it explains nothing if another error came first
    engine: str | None = None  # set if only this engine prints it

    def remedy_for(self, engine: str | None) -> str:
        if isinstance(self.remedy, str):
            return self.remedy
        return self.remedy.get(engine or "", self.remedy["any"])


@dataclass(frozen=True)
class Knowledge:
    signatures: list[Signature]  # of two that match one line, the earlier is the more exact
    marks: dict[str, re.Pattern[str]]  # by engine, text that only its logs have
    alive: re.Pattern[str]  # the process got further, so it survived any earlier error
    errors: re.Pattern[str]  # errors that are no Python exception
    vague: re.Pattern[str]  # errors whose reason is in another line, if it is anywhere
    wrappers: re.Pattern[str]  # lines that say only that the process is dying
    harmless: re.Pattern[str]  # healthy servers print these too
    warnings: re.Pattern[str]  # these may explain a failure that comes much later


@functools.cache
def known_messages() -> Knowledge:
    own = {name: _read(engine.folder / "signatures.yaml") for name, engine in ENGINES.items()}
    stacks = map(_read, sorted(Path(__file__).with_name("stacks").glob("*.yaml")))
    files: list[tuple[str | None, dict[str, Any]]] = [*own.items(), *((None, x) for x in stacks)]
    patterns = {
        key: re.compile("|".join(pattern for _, file in files for pattern in file.get(key, ())))
        for key in ("alive", "errors", "vague", "wrappers", "harmless", "warnings")
    }
    rows = ((engine, row) for engine, file in files for row in file.get("signatures", ()))
    signatures = [Signature(**row, engine=engine) for engine, row in rows]
    signatures.sort(key=lambda signature: not (signature.near or signature.launch))
    marks = {name: re.compile(file["mark"]) for name, file in own.items()}
    return Knowledge(signatures, marks, **patterns)


def _read(path: Path) -> dict[str, Any]:
    return dict(yaml.safe_load(path.read_bytes()))
