"""Tells a kernel's kind from its name."""

import gzip
import re
import statistics
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ijson
import numpy as np

from orchestrator.spec.diagnostics import InputError, Origin

IDLE, COPIES, OTHER = "idle", "memory copies", "other"

# The first that matches decides, since an expert's kernel is a GEMM too.
_KINDS = {
    "communication": (
        r"[nr]ccl|nvshmem|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce"
        r"|quickreduce|deep_?ep|ep_?dispatch|ep_?combine|(\b|\d)mori|c10d::|gloo:"
    ),
    "MoE": (
        r"(?<!_)moe|_moe(?!_forward_\d)|expert|matmul_ogs|finalize_matmul|routing|bitmatrix"
        r"|_topk_forward|topk_?gating|topk_softmax|grouped_?(gemm|topk)|m_grouped|groupproblemshape"
    ),
    "attention": (
        r"attn|attention|fmha|flash_fwd|flash::|(\b|_|\d)mla|(\b|_|\d)pa_|reshape_and_cache"
        r"|store_kvcache|reduce_segments|batch(decode|prefill)|_fwd_(grouped_)?kernel(_stage|$)"
        r"|mqa_logits|kv_cache_update"
    ),
    "GEMM": r"gemm|gemv|^cijk_|matmul|nvjet|wvsplitk|marlin|scaled_mm|(_|::(add|b)?)mm$|linear$",
}
KINDS = ("attention", "GEMM", "MoE", "communication", OTHER, COPIES, IDLE)


def kind_of(name: str) -> str:
    return next((kind for kind, words in _KINDS.items() if re.search(words, name.lower())), OTHER)


_COPIES = ("gpu_memcpy", "gpu_memset")
_NOT_A_TRACE = "Name a trace of PyTorch's profiler, such as one from `orch profile`."


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    calls: int
    total_us: float


@dataclass(frozen=True)
class Trace:
    path: Path
    device: str  # "GPU" or, if there was no kernel and operators stand in for them, "CPU"
    simulated: bool
    span_us: float  # from the first kernel to the last
    kinds: dict[str, float]  # Kernels on several streams overlap, so these may exceed the span.
    kernels: list[Kernel]  # the longest first


class _Events:
    """Those of one device or thread, in 20 bytes each."""

    def __init__(self) -> None:
        self.starts, self.lengths, self.names = array("d"), array("d"), array("I")

    def take_in_order(self) -> tuple[Any, Any, Any]:
        """Each is let go as its sorted copy is made."""
        order = np.lexsort((-np.frombuffer(self.lengths), np.frombuffer(self.starts)))
        starts, lengths, names = (
            np.asarray(vars(self).pop(key))[order] for key in list(vars(self))
        )
        return starts, lengths, names


def read_trace(path: Path) -> Trace:
    """A folder stands for the first trace in it or below it."""
    if path.is_dir():
        if not (
            found := min(
                [*path.rglob("[!.]*.trace.json"), *path.rglob("[!.]*.json.gz")], default=None
            )
        ):
            raise InputError.of(
                "not-a-trace",
                "has no *.json.gz or *.trace.json in it",
                _NOT_A_TRACE,
                Origin(str(path)),
            )
        path = found
    numbers: dict[str, int] = {}
    lanes: dict[object, _Events] = defaultdict(_Events)
    on_gpu = simulated = False
    for category, name, lane, start, length in _events(path):
        simulated |= category == "simulated"
        if category == "kernel" and not on_gpu:
            on_gpu = True
            lanes = defaultdict(
                _Events, {k: v for k, v in lanes.items() if not isinstance(k, tuple)}
            )
        if category in ("kernel", *_COPIES) or (category == "cpu_op" and not on_gpu):
            events = lanes[lane if category == "cpu_op" else lane[0]]
            events.starts.append(start)
            events.lengths.append(length)
            events.names.append(
                numbers.setdefault(COPIES if category in _COPIES else name, len(numbers))
            )
    if not lanes:
        raise InputError.of(
            "not-a-trace", "has no kernel and no operator", _NOT_A_TRACE, Origin(str(path))
        )
    return _summed(path, list(numbers), list(lanes.values()), on_gpu=on_gpu, simulated=simulated)


def _events(path: Path) -> Iterator[tuple[str, str, tuple[str, str], float, float]]:
    try:
        with path.open("rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            is_list = stream.peek(64).lstrip().startswith(b"[")
            for event in ijson.items(
                stream, "item" if is_list else "traceEvents.item", use_float=True
            ):
                if event.get("ph") == "X" and "dur" in event:
                    lane = (str(event.get("pid")), str(event.get("tid")))
                    category, name = str(event.get("cat")).lower(), str(event.get("name"))
                    yield category, name, lane, float(event["ts"]), float(event["dur"])
    except (ijson.JSONError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        message = f"is cut short, or is not JSON: {str(error).splitlines()[0]:.100}"
        raise InputError.of("not-a-trace", message, _NOT_A_TRACE, Origin(str(path))) from None
    except OSError as error:
        message = f"cannot be read: {error.strerror}"
        raise InputError.of(
            "unreadable-file", message, "Check the path.", Origin(str(path))
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError.of(
            "not-a-trace", "has an event of no known form", _NOT_A_TRACE, Origin(str(path))
        ) from None


def _summed(
    path: Path, names: list[str], lanes: list[_Events], *, on_gpu: bool, simulated: bool
) -> Trace:
    calls, totals, spans, idle = np.zeros(len(names), int), np.zeros(len(names)), [], []
    for starts, lengths, numbers in map(_Events.take_in_order, lanes):
        span, pauses = _span_and_pauses(starts, lengths)
        spans.append(span)
        idle.append(pauses)
        calls += np.bincount(numbers, minlength=len(names))
        totals += np.bincount(
            numbers, lengths if on_gpu else _own_times(starts, lengths), len(names)
        )
    every = zip(names, calls.tolist(), totals.tolist(), strict=True)
    kernels = [
        Kernel(n, n if n == COPIES else kind_of(n), c, round(t, 3)) for n, c, t in every if c
    ]
    kinds: Counter[str] = Counter()
    for kernel in kernels:
        kinds.update({kernel.kind: kernel.total_us})
    # On the CPU, only the busiest thread's pauses mean anything.
    busiest = max(range(len(lanes)), key=lambda lane: spans[lane] - idle[lane])
    counted = range(len(lanes)) if on_gpu else [busiest]
    kinds.update({IDLE: sum(idle[lane] for lane in counted)})
    return Trace(
        path=path,
        device="GPU" if on_gpu else "CPU",
        simulated=simulated,
        span_us=round(sum(spans[lane] for lane in counted), 3),
        kinds={kind: round(kinds[kind], 3) for kind in KINDS},
        kernels=sorted((k for k in kernels if k.name != COPIES), key=lambda k: -k.total_us),
    )


def _span_and_pauses(starts: Any, lengths: Any) -> tuple[float, float]:
    ends = starts + lengths
    span = float(np.maximum.accumulate(ends, out=ends)[-1] - starts[0])
    gaps = np.subtract(starts[1:], ends[:-1], out=ends[:-1])
    return span, float(gaps.sum(where=gaps > 0))


def _own_times(starts: Any, lengths: Any) -> Any:
    """An operator calls others, whose time is not its own."""
    own = lengths.copy()
    open_ones: list[tuple[int, float]] = []  # the index and the end of each
    for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        while open_ones and open_ones[-1][1] <= start:
            open_ones.pop()
        if open_ones:
            own[open_ones[-1][0]] -= length
        open_ones.append((index, start + length))
    return own.clip(min=0)


_SAME_STEPS = (0.9, 1.1)


@dataclass(frozen=True)
class KernelChange(Kernel):
    """`calls` and `total_us` are those of the second trace."""

    calls_before: int
    total_us_before: float
    change_us: float


def kernel_changes(a: Trace, b: Trace) -> list[KernelChange]:
    """The largest come first. A kernel that one trace lacks has no calls there."""
    before, after = ({kernel.name: kernel for kernel in trace.kernels} for trace in (a, b))
    found = []
    for name, kernel in (before | after).items():
        absent = Kernel(name, kernel.kind, 0, 0)
        old, new = before.get(name, absent), after.get(name, absent)
        change = round(new.total_us - old.total_us, 3)
        found.append(
            KernelChange(name, new.kind, new.calls, new.total_us, old.calls, old.total_us, change)
        )
    return sorted(found, key=lambda each: -abs(each.change_us))


def step_count_warning(found: list[KernelChange]) -> str | None:
    """A trace of more steps has more of every kernel, which is no change in speed."""
    ratios = [each.calls / each.calls_before for each in found if each.calls and each.calls_before]
    if not ratios or _SAME_STEPS[0] <= (ratio := statistics.median(ratios)) <= _SAME_STEPS[1]:
        return None
    return f"B calls the same kernels {ratio:.2g} times as often as A, so they may differ in steps"
