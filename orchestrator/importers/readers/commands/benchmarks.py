"""Describes the workload of a script's benchmark commands, such as `vllm bench serve`."""

from collections.abc import Sequence

from orchestrator.adapters.catalog import read_int
from orchestrator.importers.description import Report, Workload
from orchestrator.importers.engine_flags import Flags
from orchestrator.importers.readers.commands.programs import Call
from orchestrator.importers.readers.commands.servers import Server
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.schema.values import parse_count

_FLAGS_LEFT_OUT = (
    "num-prompts", "dataset-path", "burstiness", "random-prefix-len", "warmup-requests",
)  # fmt: skip


def describe_workload(calls: Sequence[Call], server: Server, report: Report) -> Workload:
    """Return the traffic that the benchmark commands among a shell script's `calls` send.

    It has the first benchmark's input and output lengths, with every concurrency and request rate
    that is run at those lengths.
    """
    workload = _default_workload(server)
    benchmarks = [call for call in calls if call.program.kind == "benchmark"]
    if not benchmarks:
        return workload
    runs = [call.parse_flags() for call in benchmarks]
    first = runs[0]
    isl, osl = _lengths(first)
    matching = [flags for flags in runs if _lengths(flags) == (isl, osl)]
    left_out = [f"--{name}" for name in _FLAGS_LEFT_OUT if name in first]
    if len(matching) < len(runs):
        left_out.append("other lengths")

    # SGLang's ratio means what orch's does. vLLM's is a spread, whose default of 0 is orch's 1.
    ratio = _positive_number(first.first_word("random-range-ratio"))
    if benchmarks[0].program.name == "vllm":
        if ratio:
            left_out.append("--random-range-ratio")
        ratio = 1
    if left_out:
        what = f"the benchmark's {', '.join(left_out)}"
        report.left_out(
            what, "Set what you need under sweep in the topology.", benchmarks[0].origin
        )

    concurrencies = {parse_count(flags.first_word("max-concurrency")) for flags in matching}
    rates = dict.fromkeys(_positive_number(flags.first_word("request-rate")) for flags in matching)
    workload.isl = isl or workload.isl
    workload.osl = osl or workload.osl
    workload.range_ratio = ratio if isl else None
    workload.concurrency = sorted(concurrency for concurrency in concurrencies if concurrency)
    workload.request_rate = ",".join(f"{rate:g}" for rate in rates if rate) or None
    return workload


def _default_workload(server: Server) -> Workload:
    """Return an empty workload, or a shorter one if orch's default exceeds the server's context."""
    context_flag = server.engine.limits["context_length"].key.name
    context = read_int(server.flags.first_word(context_flag) or "")
    if context and 4 <= context <= Sweep().isl + Sweep().osl:
        return Workload(isl=context // 2, osl=context // 4)
    return Workload()


def _lengths(flags: Flags) -> tuple[int | None, int | None]:
    """Return a benchmark's input and output lengths, each as None if it is not given."""
    isl = parse_count(flags.first_word("random-input-len", "random-input"))
    osl = parse_count(flags.first_word("random-output-len", "random-output"))
    return isl or None, osl or None


def _positive_number(text: str | None) -> float | None:
    """Return a text as a number, or None unless it is a finite number above zero."""
    try:
        number = float(text or 0)
    except ValueError:
        return None
    if not 0 < number < 1e9:
        return None
    return int(number) if number.is_integer() else number
