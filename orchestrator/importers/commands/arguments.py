"""Reads a program's words as flags."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from orchestrator.adapters.catalog import Catalog
from orchestrator.importers.commands.programs import Call
from orchestrator.importers.shell.variables import is_only_unknown
from orchestrator.spec.diagnostics import Origin

_ONE_AT_MOST = ("1", "?")  # values of a flag, as argparse writes that
# These are vLLM's.
_SHORT = {
    "tp": "tensor-parallel-size", "pp": "pipeline-parallel-size", "dp": "data-parallel-size",
    "dpl": "data-parallel-size-local", "dpa": "data-parallel-address",
    "dpp": "data-parallel-rpc-port", "dpr": "data-parallel-start-rank",
    "dpn": "data-parallel-rank", "dcp": "decode-context-parallel-size",
    "ep": "enable-expert-parallel", "q": "quantization", "cc": "compilation-config",
    "sc": "speculative-config", "ac": "attention-config", "asc": "api-server-count",
    "O": "compilation-config", "n": "nnodes", "r": "node-rank",
}  # fmt: skip


@dataclass
class Arguments:
    flags: dict[str, list[str]] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    loose: list[tuple[str, Origin]] = field(default_factory=list)  # words that no flag takes
    every: list[tuple[str, list[str]]] = field(default_factory=list)  # with those that are repeated

    def text(self, *names: str) -> str | None:
        return next((self.flags[name][0] for name in names if self.flags.get(name)), None)


def arguments_of(
    call: Call, canonical: Callable[[str], str] = str, catalog: Catalog | None = None
) -> Arguments:
    """The catalog says how many words a flag takes. The last of two flags wins, as in argparse."""
    found, values, takes = Arguments(), list[str](), "0"
    for word, origin in zip(call.words, call.origins, strict=True):
        word = re.sub(r"^-O(\d)$", r"--optimization-level=\1", word)
        if flag := re.fullmatch(r"(?s)(--?)([A-Za-z][\w-]*)(\.[\w.+-]+)?(?:=(.*))?", word):
            stem = _SHORT.get(flag[2], flag[2]) if flag[1] == "-" else flag[2]
            name = canonical(stem.replace("_", "-") + (flag[3] or ""))
            values = found.flags[name] = [] if flag[4] is None else [flag[4]]
            spec = catalog and catalog.flags.get(name)
            takes = spec.values if spec else "*"
            found.origins[name] = origin
            found.every.append((name, values))
        # A variable after a whole flag is more likely to hold further flags than a further value.
        elif (values and (takes in _ONE_AT_MOST or is_only_unknown(word))) or takes == "0":
            found.loose += [(word, origin)] * bool(word)
        else:
            values.append(word)
    return found
