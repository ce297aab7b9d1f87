"""Limits on latency: for each request, as goodput has them, or for a statistic of a point."""

import itertools
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import BeforeValidator, Field, create_model, model_validator

from orchestrator.spec.schema.validation import BadValueError, Schema
from orchestrator.spec.schema.values import one_of

Statistic = Literal["mean", "median", "p90", "p99", "p99.9"]
Latency = Literal["ttft", "tpot", "e2el"]

INTERACTIVITY = "interactivity"  # It is the tokens a second that one user gets, or 1000 / TPOT.

_Positive = Annotated[float, Field(gt=0)]
_NAMES = (*get_args(Latency), INTERACTIVITY)


def _pairs(value: object) -> object:
    """InferenceX writes them as `ttft:200 tpot:50`."""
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


FROM_TEXT = BeforeValidator(_pairs)


class Goodput(Schema):
    """In milliseconds."""

    ttft: _Positive | None = None
    tpot: _Positive | None = None
    e2el: _Positive | None = None


class SloLimit(NamedTuple):
    statistic: str
    name: str
    value: float

    @property
    def latency(self) -> str:
        return "tpot" if self.name == INTERACTIVITY else self.name

    @property
    def ms(self) -> float:
        return 1000 / self.value if self.name == INTERACTIVITY else self.value

    def __str__(self) -> str:
        if self.name == INTERACTIVITY:
            return f"{self.statistic} tokens/s a user of at least {self.value:g}"
        return f"{self.statistic} {self.name.upper()} within {self.value:g} ms"

    def describe_result(self, ms: float | None) -> str:
        """Says what a point had, in this limit's own unit."""
        if self.name == INTERACTIVITY:
            figure = f"{1000 / ms:.1f}" if ms else "not measured"
            return f"{self.statistic} tokens/s a user is {figure}"
        figure = f"{ms:,.{0 if ms >= 100 else 1}f} ms" if ms else "not measured"
        return f"{self.statistic} {self.name.upper()} is {figure}"


if TYPE_CHECKING:
    _WithOwnStatistics = Goodput
else:
    _keys = map("_".join, itertools.product(get_args(Statistic), _NAMES))
    _fields: dict[str, Any] = dict.fromkeys(_keys, (_Positive | None, None))
    _WithOwnStatistics = create_model("Limits", __base__=Goodput, **_fields)


class Slo(_WithOwnStatistics):
    """An SLO. A key such as `p99_ttft` names its own statistic, and the others take `at`."""

    interactivity: _Positive | None = None
    at: Annotated[Statistic, one_of(Statistic, "a statistic")] = "p90"

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if not self.limits:
            raise BadValueError("sets no limit", "Write it in ms, like ttft:2000,tpot:50.")
        return self

    @property
    def limits(self) -> list[SloLimit]:
        given = ((key.rpartition("_"), value) for key, value in self if value and key != "at")
        found = (SloLimit(own or self.at, name, value) for (own, _, name), value in given)
        return sorted(found, key=lambda limit: _NAMES.index(limit.name))

    @property
    def for_each_request(self) -> Goodput:
        """Where a latency has several limits, a single request is held to the widest."""
        return Goodput(**{x.latency: x.ms for x in sorted(self.limits, key=lambda x: x.ms)})

    def __str__(self) -> str:
        return " and ".join(map(str, self.limits))
