"""Takes the workload from a script's benchmark commands."""

import contextlib
from collections.abc import Sequence

from orchestrator.adapters.catalog import read_int
from orchestrator.importers.commands.arguments import Arguments, arguments_of
from orchestrator.importers.commands.programs import Call
from orchestrator.importers.commands.servers import Server
from orchestrator.importers.source import Imported, as_written
from orchestrator.importers.values import Document, present
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.schema.values import parse_count

_LENGTHS = ("random-input-len", "random-output-len")
_LEFT = ("num-prompts", "dataset-path", "burstiness", "random-prefix-len", "warmup-requests")


def sweep_of(calls: Sequence[Call], server: Server, made: Imported) -> Document:
    """Takes the first benchmark's lengths, and every concurrency at which those are run."""
    benchmarks = [(x, arguments_of(x)) for x in calls if x.program.kind == "benchmark"]
    if not benchmarks:
        return _fitting(server)
    call, first = benchmarks[0]
    isl, osl = lengths = _lengths(first)
    alike = [each for _, each in benchmarks if _lengths(each) == lengths]
    concurrencies = {parse_count(each.text("max-concurrency")) for each in alike}
    rates = dict.fromkeys(_number(each.text("request-rate")) for each in alike)
    left = [f"--{name}" for name in _LEFT if name in first.flags]
    left += ["other lengths"] * (len(alike) < len(benchmarks))
    # SGLang's ratio means what orch's does. vLLM's is a spread, and its default of 0 is none.
    ratio = _number(first.text("random-range-ratio"))
    if call.program.name == "vllm":
        left, ratio = left + ["--random-range-ratio"] * bool(ratio), 1
    if left:
        why = "Set what you need under sweep."
        made.left_out(f"the benchmark's {', '.join(left)}", why, call.origin)
    return _fitting(server) | present(
        isl=isl,
        osl=osl,
        range_ratio=as_written(f"{ratio:g}") if ratio and isl else None,
        concurrency=sorted(filter(None, concurrencies)),
        request_rate=",".join(f"{rate:g}" for rate in rates if rate) or None,
    )


def _lengths(arguments: Arguments) -> list[int | None]:
    return [
        parse_count(arguments.text(name, name.removesuffix("-len"))) or None for name in _LENGTHS
    ]


def _number(text: str | None) -> float | None:
    with contextlib.suppress(ValueError):
        return number if 0 < (number := float(text or 0)) < 1e9 else None
    return None


def _fitting(server: Server) -> Document:
    """Gives lengths for a server whose context is too short for the usual ones."""
    context = read_int(server.arguments.text(server.engine.limits["context_length"].key.name) or "")
    is_short = context and 4 <= context <= Sweep().isl + Sweep().osl
    return {"isl": context // 2, "osl": context // 4} if context and is_short else {}
