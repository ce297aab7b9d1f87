"""Limits on latency: for each single request (goodput), or for a percentile of them (an SLO)."""

import itertools
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import BeforeValidator, Field, create_model, model_validator

from orchestrator.spec.schema.validation import BadValueError, Schema
from orchestrator.spec.schema.values import Positive, one_of

Statistic = Literal["mean", "median", "p90", "p99", "p99.9"]
Latency = Literal["ttft", "tpot", "e2el"]

INTERACTIVITY = "interactivity"  # This is tokens/s per user: 1000 / TPOT in ms.

_METRICS = (*get_args(Latency), INTERACTIVITY)


def _parse_limits(value: object) -> object:
    """Turn text in InferenceX's form, "ttft:200 tpot:50", into a map. Keep any other value."""
    if not isinstance(value, str):
        return value
    text = re.sub(r"\s*[:=]\s*", ":", value.lower())
    pairs = [f"{pair}:".split(":")[:2] for pair in re.findall(r"[^\s,]+", text)]
    for name, limit in pairs:
        if re.fullmatch(r"p[\d.]+_\w+", name) and name.split("_")[0] not in get_args(Statistic):
            remedy = f"Use one of {', '.join(get_args(Statistic))}."
            raise BadValueError(f'"{name}" has no known statistic', remedy)
        if re.fullmatch(r"[\d.]+m?s", limit):
            raise BadValueError(f'"{limit}" has a unit', "Give the number of ms alone: ttft:2000.")
    if len(dict(pairs)) < len(pairs):
        raise BadValueError("gives one limit twice", "Keep one of them.")
    return dict(pairs)


LIMITS_FROM_TEXT = BeforeValidator(_parse_limits)


class Goodput(Schema):
    """The latencies, in milliseconds, that a request must stay within to count towards goodput."""

    ttft: Positive | None = None
    """The longest time to first token (TTFT), in ms."""
    tpot: Positive | None = None
    """The longest time per output token (TPOT), in ms."""
    e2el: Positive | None = None
    """The longest end-to-end latency of a request, in ms."""


class SloLimit(NamedTuple):
    """One condition of an SLO, such as a p99 TTFT within 2000 ms."""

    statistic: str
    name: str  # The metric: ttft, tpot, e2el or interactivity.
    value: float  # The most milliseconds for a latency, or the fewest tokens/s for interactivity.

    @property
    def latency(self) -> str:
        """The latency that this limit bounds. A limit on interactivity bounds TPOT."""
        return "tpot" if self.name == INTERACTIVITY else self.name

    @property
    def ms(self) -> float:
        """The highest latency that meets this limit, in milliseconds."""
        return 1000 / self.value if self.name == INTERACTIVITY else self.value

    def __str__(self) -> str:
        if self.name == INTERACTIVITY:
            return f"{self.statistic} tokens/s per user of at least {self.value:g}"
        return f"{self.statistic} {self.name.upper()} within {self.value:g} ms"

    def describe_result(self, ms: float | None) -> str:
        """Describe a measured latency in this limit's unit, as in "p99 TTFT is 1,911 ms"."""
        is_interactivity = self.name == INTERACTIVITY
        if not ms:
            figure = "not measured"
        elif is_interactivity:
            figure = f"{1000 / ms:.1f}"
        else:
            figure = f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.1f} ms"
        metric = "tokens/s per user" if is_interactivity else self.name.upper()
        return f"{self.statistic} {metric} is {figure}"


# This base class has a field for each pair of a statistic and a metric, such as p99_ttft. Type
# checkers cannot follow a class that is built at run time.
if TYPE_CHECKING:
    _SloFields = Goodput
else:
    _fields: dict[str, Any] = {
        f"{statistic}_{metric}": (
            Positive | None,
            Field(None, description=f"The limit `{metric}`, applied to the {statistic}."),
        )
        for statistic, metric in itertools.product(get_args(Statistic), _METRICS)
    }
    _SloFields = create_model("SloFields", __base__=Goodput, **_fields)


class Slo(_SloFields):
    """A service-level objective: the highest latencies in ms, or the lowest tokens/s for a user.

    A key such as `p99_ttft` names its statistic. A key such as `ttft` uses the statistic in `at`.
    """

    interactivity: Positive | None = None
    """The fewest output tokens/s per user, which is 1000 divided by TPOT in ms."""
    at: Annotated[Statistic, one_of(Statistic, "a statistic")] = "p90"
    """The statistic that the limits `ttft`, `tpot`, `e2el` and `interactivity` apply to."""

    @model_validator(mode="after")
    def _require_a_limit(self) -> Self:
        if not self.limits:
            raise BadValueError("sets no limit", "Write it in ms, like ttft:2000,tpot:50.")
        return self

    @property
    def limits(self) -> list[SloLimit]:
        """The conditions that this SLO sets, ordered by metric."""
        limits = []
        for key, value in self:
            if value and key != "at":
                statistic, _, metric = key.rpartition("_")
                limits.append(SloLimit(statistic or self.at, metric, value))
        return sorted(limits, key=lambda limit: _METRICS.index(limit.name))

    @property
    def for_each_request(self) -> Goodput:
        """This SLO as limits on a single request. Of several on one latency, the loosest wins."""
        loosest_last = sorted(self.limits, key=lambda limit: limit.ms)
        return Goodput(**{limit.latency: limit.ms for limit in loosest_last})

    def __str__(self) -> str:
        return " and ".join(map(str, self.limits))
