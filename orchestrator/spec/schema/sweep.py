"""The parts of a topology that say how to measure it."""

import enum
import math
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WrapValidator, model_validator
from pydantic.fields import FieldInfo

from orchestrator.spec.schema.slo import FROM_TEXT, Goodput, Slo
from orchestrator.spec.schema.validation import BadValueError, Schema, describe
from orchestrator.spec.schema.values import (
    MAX_CONCURRENCY,
    Concurrencies,
    Seconds,
    Text,
    Words,
    one_of,
    one_or_many,
    whole_number,
)
from orchestrator.spec.secrets.environment import FromEnv

AGENTX = "agentx"
MAX_TOKENS = 1 << 22
MAX_REQUESTS = 1 << 21
MAX_RATES = 256

Endpoint = Literal["completions", "chat"]
PromptMethod = Literal["words", "inferencex"]

_Tokens = Annotated[int, whole_number(1, MAX_TOKENS)]
_Positive = Annotated[float, Field(gt=0)]


class Question(Schema):
    ask: Text
    answer: Annotated[list[Text], Field(min_length=1), one_or_many(str)]  # any one of these


QUESTIONS = {
    "What is the capital of France?": ["Paris"],
    "What is 17 plus 25?": ["42", "forty-two"],
    "Which day of the week comes after Monday?": ["Tuesday"],
    "What is the opposite of hot?": ["cold"],
    "I have 7 boxes of 6 eggs and break 5. How many whole eggs are left?": ["37", "thirty-seven"],
}


class Canary(Schema):
    enabled: bool = True
    questions: Annotated[list[Question], Field(max_length=32)] = []  # empty for QUESTIONS
    allowed_wrong: Annotated[int, whole_number(0, 32)] | None = None  # None for a fifth of them
    max_tokens: _Tokens = 512


class Expected(Schema):
    """Published figures for one point."""

    concurrency: Annotated[int, whole_number(1, MAX_CONCURRENCY)]
    isl: _Tokens
    osl: _Tokens
    total_token_throughput: _Positive | None = None
    output_throughput: _Positive | None = None
    median_tpot_ms: _Positive | None = None
    median_ttft_ms: _Positive | None = None
    source: Text | None = None

    @model_validator(mode="after")
    def _has_a_figure(self) -> Self:
        if not (self.total_token_throughput or self.output_throughput or self.median_tpot_ms):
            remedy = "Give total_token_throughput, output_throughput or median_tpot_ms."
            raise BadValueError("states no speed", remedy)
        return self


class Tag(enum.Flag):
    """What a key of the sweep does. --resume, `compare` and the report all go by these tags."""

    WORKLOAD = enum.auto()  # what is asked of the server. Points that differ cannot be compared
    METHOD = enum.auto()  # how it is measured. `compare` lists a difference
    CLIENT = enum.auto()  # where the load is made. `compare` lists it, and --resume may change it
    JUDGING = enum.auto()  # how a point is judged
    EXTENT = enum.auto()  # which points there are, and how long to try. --resume may change it
    # The kinds of workload. A key with none of these tags applies to all.
    RANDOM = enum.auto()
    DATASET = enum.auto()
    REPLAY = enum.auto()


_OWN_LOAD = Tag.RANDOM | Tag.DATASET  # orch's own load generator sends these
_KINDS = _OWN_LOAD | Tag.REPLAY
_LENGTHS, _TRACE = Tag.WORKLOAD | Tag.RANDOM, Tag.WORKLOAD | Tag.REPLAY
_REQUESTS, _SENDING = Tag.WORKLOAD | _OWN_LOAD, Tag.METHOD | _OWN_LOAD
_Rate = Annotated[float, Field(ge=0.001)]
_IN_WORDS = {
    "shared_prefix": "{} shared",
    "prefix_groups": "{} prefixes",
    "timestamps": "in a closed loop",
    "turns": "{} turns",
    "think_time": "{} s to think",
    "request_rate": "{} requests/s",
}


def _rates(value: object) -> object:
    """One rate stays a number, as it is stored by earlier releases."""
    words = re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value
    if not isinstance(words, list):
        return value
    try:
        rates = list(dict.fromkeys(map(float, words)))
    except (TypeError, ValueError):
        rates = []
    has_leading_zero = any(re.fullmatch(r"0\d*", str(word)) for word in words)
    if (
        has_leading_zero
        or not 0 < len(rates) <= MAX_RATES
        or not all(0.001 <= x < 1e9 for x in rates)
    ):
        remedy = "Give requests a second, with a point for decimals: 2.5, or 10,30 for two points."
        raise BadValueError(f"{describe(value)} is not a rate, or a list of them", remedy)
    return rates if rates[1:] else rates[0]


def _still_from_env(value: object, validate: Callable[[object], str]) -> str:
    """A sweep may have no plan to say which of its words are secret, so the word itself says."""
    text = validate(value)
    return value if isinstance(value, FromEnv) else text


class Sweep(Schema):
    isl: Annotated[_Tokens, _LENGTHS] = 1024
    osl: Annotated[_Tokens, _REQUESTS] = 1024
    concurrency: Annotated[Concurrencies, Tag.EXTENT] = []
    range_ratio: Annotated[float, Field(ge=0, le=1), _LENGTHS] = 0.8
    shared_prefix: Annotated[int, whole_number(0, MAX_TOKENS), _LENGTHS] = 0
    prefix_groups: Annotated[int, whole_number(1, MAX_REQUESTS), _LENGTHS] = 1
    dataset: Annotated[Text | None, Tag.WORKLOAD | Tag.DATASET] = None
    # Without it, a Mooncake trace is sent in a closed loop, as any other dataset is.
    timestamps: Annotated[bool, Tag.WORKLOAD | Tag.DATASET] = True
    turns: Annotated[int, whole_number(1, 1000), _REQUESTS] = 1
    think_time: Annotated[float, Field(ge=0, le=3600), _REQUESTS] = 0
    num_prompts: Annotated[Annotated[int, whole_number(1, MAX_REQUESTS)] | None, _REQUESTS] = None
    warmups: Annotated[Annotated[int, whole_number(0, MAX_REQUESTS)] | None, _SENDING] = None
    # Without num_prompts and warmups, these many requests are sent for each stream.
    prompts_per_stream: Annotated[int, whole_number(1, 1000), _REQUESTS] = 10
    warmups_per_stream: Annotated[int, whole_number(0, 1000), _SENDING] = 2
    repeat: Annotated[int, whole_number(1, 1000), Tag.EXTENT] = 1
    retries: Annotated[int, whole_number(0, 100), Tag.EXTENT] = 0
    seed: Annotated[int, whole_number(0, (1 << 32) - 1), Tag.METHOD] = 0
    request_rate: Annotated[
        _Rate | list[_Rate] | None,
        BeforeValidator(_rates, float | str | list[float] | None),
        _REQUESTS,
    ] = None
    endpoint: Annotated[Endpoint, one_of(Endpoint, "an endpoint"), _REQUESTS] = "completions"
    prompts: Annotated[PromptMethod, one_of(PromptMethod, "a prompt method"), _LENGTHS] = "words"
    # Whether the prompts' text follows the seed, as their lengths do.
    reuse_prompts: Annotated[bool, _SENDING] = False
    tokenizer: Annotated[Text | None, Tag.METHOD] = None
    # None until the compiler has seen whether there is MTP, which turns it on.
    chat_template: Annotated[bool | None, Tag.METHOD] = None
    goodput: Annotated[Annotated[Goodput, FROM_TEXT] | None, Tag.JUDGING] = None
    find: Annotated[Annotated[Slo, FROM_TEXT] | None, Tag.EXTENT] = None
    slo: Annotated[Annotated[Slo, FROM_TEXT] | None, Tag.EXTENT] = None
    tags: Annotated[Words, Tag.EXTENT] = []
    trace: Annotated[Text | None, _TRACE] = None  # AGENTX, or a file
    duration: Annotated[Seconds, _TRACE] = 3600
    aiperf_args: Annotated[list[Annotated[Text, WrapValidator(_still_from_env)]], _TRACE] = []
    # Without it each request connects anew, and its times include that.
    keep_alive: Annotated[bool, _SENDING] = True
    stall_timeout: Annotated[Seconds, Tag.EXTENT] = 300
    processes: Annotated[Annotated[int, whole_number(1, 256)] | None, Tag.CLIENT] = None
    client_host: Annotated[Text | None, Tag.CLIENT] = None
    canary: Annotated[Canary, Tag.JUDGING] = Canary()
    expected: Annotated[list[Expected], Tag.JUDGING] = []
    shortfall: Annotated[float, Field(gt=1), Tag.JUDGING] = 2

    @property
    def kind(self) -> Tag:
        return Tag.REPLAY if self.trace else Tag.DATASET if self.dataset else Tag.RANDOM

    @property
    def has_own_lengths(self) -> bool:
        """Whether a file, and not `isl`, says how long the requests are."""
        return self.kind != Tag.RANDOM

    @property
    def rates(self) -> list[float]:
        """It is empty unless there are several, each of which is a point."""
        return self.request_rate if isinstance(self.request_rate, list) else []

    @property
    def points(self) -> int:
        return len(self.concurrency) * max(len(self.rates), 1) * self.repeat

    def values_tagged(self, wanted: Tag) -> dict[str, Any]:
        """The keys that have one of these tags and apply to this kind of workload, as JSON."""
        tags = {key: _tags_of(field) for key, field in Sweep.model_fields.items()}
        keys = {k for k, t in tags.items() if t & wanted and (self.kind in t or not t & _KINDS)}
        return self.model_dump(mode="json", include=keys)

    @property
    def workload(self) -> str:
        """The workload in words, for a heading."""
        if self.trace:
            return f"replay of {self.trace} for {self.duration:g} s"
        return PurePath(self.dataset).name if self.dataset else f"{self.isl} in, {self.osl} out"

    @property
    def description(self) -> str:
        """The workload, with each of its other keys that is not at its default."""
        usual = Sweep().model_dump(mode="json")
        said = ("isl", "osl", "trace", "duration", "num_prompts", "dataset")
        keys = self.values_tagged(Tag.WORKLOAD) | ({"request_rate": None} if self.rates else {})
        unusual = (
            _IN_WORDS.get(key, f"{key} {{}}").format(f"{x:g}" if isinstance(x, float) else x)
            for key, x in keys.items()
            if key not in said and x != usual[key]
        )
        return ", ".join([self.workload, *unusual])

    def measured_count(self, concurrency: int) -> int:
        return self.num_prompts or self._whole(self.prompts_per_stream) * concurrency

    def warmup_count(self, concurrency: int) -> int:
        usual = self._whole(self.warmups_per_stream) * concurrency
        return usual if self.warmups is None else self.warmups

    def _whole(self, requests: int) -> int:
        """Each stream has whole conversations, or some streams would stand idle at the end."""
        return math.ceil(requests / self.turns) * self.turns


def _tags_of(field: FieldInfo) -> Tag:
    (tags,) = (found for found in field.metadata if isinstance(found, Tag))
    return tags


class SizedFor(Schema):
    """The least workload that limits are derived for, whatever the sweep asks."""

    concurrency: Annotated[int, whole_number(1, MAX_CONCURRENCY)] | None = None
    isl: _Tokens | None = None
    osl: _Tokens | None = None

    def grown_to_fit(self, sweep: Sweep) -> Self:
        """Returns these sizes, each increased to the sweep's own where that is larger."""
        return type(self)(
            concurrency=max([*sweep.concurrency, self.concurrency or 0]) or None,
            isl=max(sweep.isl, self.isl or 0),
            osl=max(sweep.osl, self.osl or 0),
        )


class Eval(Schema):
    task: Text = "gsm8k"  # lm-eval's name for it, or the path of a task's YAML file
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    metric: Text | None = None
    limit: Annotated[int, whole_number(1, MAX_REQUESTS)] | None = None
    max_tokens: _Tokens | None = None
