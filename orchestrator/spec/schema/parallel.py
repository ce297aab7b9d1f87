"""How a worker divides the model among its GPUs: `DEP8`, or `{tp: 2, dp: 4, pp: 2, ep: 8}`."""

import re
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self, cast

from pydantic import PlainSerializer

from orchestrator.spec.diagnostics import suggest
from orchestrator.spec.schema.validation import BadValueError, describe
from orchestrator.spec.schema.values import Layout, count_within, parsed_by

MAX_WORKER_GPUS = 1024


class Sizes(NamedTuple):
    """A worker's tensor, data, pipeline and expert parallel sizes.

    `tp` and `dp` apply to attention. `ep` divides the experts among the GPUs of one pipeline stage.
    """

    tp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, layout: Layout, gpus: int) -> Self:
        """Return the sizes that a named layout, such as DEP, has on this many GPUs."""
        dp = gpus if layout.startswith("D") else 1
        return cls(gpus // dp, dp, 1, gpus if "E" in layout else 1)

    @property
    def stage_gpus(self) -> int:
        """The number of GPUs in one pipeline stage."""
        return self.tp * self.dp


@dataclass(frozen=True)
class Parallel:
    """The parsed value of a worker's `parallel` key: a layout such as DEP, and a count of GPUs."""

    layout: Layout
    gpus: int
    mixed: Sizes | None = None  # The exact sizes, if no name such as DEP8 describes them.

    @classmethod
    def of(cls, sizes: Sizes) -> Self:
        """Return the value of `parallel` that has these sizes, under the nearest layout's name."""
        layout: Layout
        if sizes.dp > 1:
            layout = "DEP" if sizes.ep > 1 else "DTP"
        else:
            layout = "TEP" if sizes.ep > 1 else "TP"
        gpus = sizes.stage_gpus * sizes.pp
        return cls(layout, gpus, None if sizes == Sizes.of(layout, gpus) else sizes)

    @property
    def sizes(self) -> Sizes:
        return self.mixed or Sizes.of(self.layout, self.gpus)

    @property
    def written(self) -> str | dict[str, int]:
        """The shortest way to write this in a topology, such as "DEP8" or {"tp": 8, "pp": 2}."""
        if not self.mixed:
            return f"{self.layout}{self.gpus}"
        return {name: size for name, size in self.mixed._asdict().items() if size > 1}

    @property
    def as_yaml(self) -> str:
        """The value as YAML text on one line, such as `DEP8` or `{tp: 8, pp: 2}`."""
        return str(self.written).replace("'", "")

    def __str__(self) -> str:
        written = self.written
        if isinstance(written, str):
            return written
        return "-".join(f"{name.upper()}{size}" for name, size in written.items())


def parse_parallel(value: object) -> Parallel:
    """Parse the key `parallel`, which holds a name such as "DEP8" or a map of sizes."""
    if isinstance(value, dict):
        return _parse_sizes(value)
    match = re.fullmatch(r"(TP|TEP|DEP|DTP)[ _-]?([0-9]{1,9})", str(value).strip().upper())
    if not match or not 1 <= int(match[2]) <= MAX_WORKER_GPUS:
        raise BadValueError(
            f"{describe(value)} is not a parallel layout",
            f"Write TP, TEP, DEP or DTP and the worker's GPU count (1 to {MAX_WORKER_GPUS}): DEP8. "
            "Or write a map: {tp: 8, pp: 2}.",
        )
    return Parallel(cast(Layout, match[1]), int(match[2]))


def _parse_sizes(written: dict[str, object]) -> Parallel:
    for name in written:
        if name not in Sizes._fields:
            raise BadValueError(f"{describe(name)} is not a size", suggest(name, Sizes._fields))
    sizes = {
        name: count_within(size, 1, MAX_WORKER_GPUS)
        for name, size in written.items()
        if size is not None
    }
    parallel = Parallel.of(Sizes(**sizes))
    if parallel.gpus > MAX_WORKER_GPUS:
        message = f"tp x dp x pp is {parallel.gpus} GPUs, and the limit is {MAX_WORKER_GPUS}"
        raise BadValueError(message, "For more copies of the model, use workers.")
    return parallel


ParallelLayout = Annotated[
    Parallel,
    parsed_by(parse_parallel, str | dict[str, int]),
    PlainSerializer(lambda parallel: parallel.written),
]
