"""The sections of a topology that say how to measure it: `sweep`, `sized_for` and `eval`."""

import enum
import math
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WrapValidator, model_validator
from pydantic.fields import FieldInfo

from orchestrator.spec.schema.slo import LIMITS_FROM_TEXT, Goodput, Slo
from orchestrator.spec.schema.validation import BadValueError, Schema, describe
from orchestrator.spec.schema.values import (
    MAX_CONCURRENCY,
    Concurrencies,
    Positive,
    Seconds,
    Text,
    Words,
    one_of,
    one_or_many,
    whole_number,
)
from orchestrator.spec.secrets.environment import FromEnv

AGENTX = "agentx"  # This value of `trace` selects InferenceX's agentic traces instead of a file.
MAX_TOKENS = 1 << 22
MAX_REQUESTS = 1 << 21
MAX_RATES = 256

Endpoint = Literal["completions", "chat"]
PromptMethod = Literal["words", "inferencex"]

_Tokens = Annotated[int, whole_number(1, MAX_TOKENS)]
_Rate = Annotated[float, Field(ge=0.001)]


class Question(Schema):
    """A question for checking a server's output. A reply with any listed answer is correct."""

    ask: Text
    answer: Annotated[list[Text], Field(min_length=1), one_or_many(str)]


QUESTIONS = {
    "What is the capital of France?": ["Paris"],
    "What is 17 plus 25?": ["42", "forty-two"],
    "Which day of the week comes after Monday?": ["Tuesday"],
    "What is the opposite of hot?": ["cold"],
    "I have 7 boxes of 6 eggs and break 5. How many whole eggs are left?": ["37", "thirty-seven"],
}


class Canary(Schema):
    """A check that the server's text makes sense, made by asking questions with known answers."""

    enabled: bool = True
    questions: Annotated[list[Question], Field(max_length=32)] = []  # Empty means QUESTIONS.
    allowed_wrong: Annotated[int, whole_number(0, 32)] | None = None  # None allows a fifth.
    max_tokens: _Tokens = 512


class Expected(Schema):
    """Published figures for one concurrency and request size, which a measurement should reach."""

    concurrency: Annotated[int, whole_number(1, MAX_CONCURRENCY)]
    isl: _Tokens
    osl: _Tokens
    total_token_throughput: Positive | None = None
    output_throughput: Positive | None = None
    median_tpot_ms: Positive | None = None
    median_ttft_ms: Positive | None = None
    source: Text | None = None

    @model_validator(mode="after")
    def _require_a_speed(self) -> Self:
        if not (self.total_token_throughput or self.output_throughput or self.median_tpot_ms):
            remedy = "Give total_token_throughput, output_throughput or median_tpot_ms."
            raise BadValueError("states no speed", remedy)
        return self


class Tag(enum.Flag):
    """A label on a key of `Sweep` that says what the key affects.

    --resume, `orch compare` and the report use these labels to decide which differences matter.
    """

    WORKLOAD = enum.auto()  # What the server is asked. Results that differ here are not comparable.
    METHOD = enum.auto()  # How the measurement is made. `compare` lists a difference.
    CLIENT = enum.auto()  # Where the client runs. `compare` lists it, and --resume may change it.
    JUDGING = enum.auto()  # How a result is judged.
    EXTENT = enum.auto()  # Which points to measure, and how long to try. --resume may change it.
    # These are the kinds of workload. A key with none of these tags applies to every kind.
    RANDOM = enum.auto()
    DATASET = enum.auto()
    REPLAY = enum.auto()


_SENT_BY_ORCH = Tag.RANDOM | Tag.DATASET  # A replay is sent by aiperf instead.
_ALL_KINDS = _SENT_BY_ORCH | Tag.REPLAY
_PROMPTS = Tag.WORKLOAD | Tag.RANDOM
_TRACE = Tag.WORKLOAD | Tag.REPLAY
_REQUESTS = Tag.WORKLOAD | _SENT_BY_ORCH
_SENDING = Tag.METHOD | _SENT_BY_ORCH

# `Sweep.description` puts a key's value into its phrase.
_PHRASES = {
    "shared_prefix": "{} shared",
    "prefix_groups": "{} prefixes",
    "timestamps": "in a closed loop",
    "turns": "{} turns",
    "think_time": "{} s to think",
    "request_rate": "{} requests/s",
}


def _parse_rates(value: object) -> object:
    """Parse request rates such as "10,30" into a list. A single rate stays a plain number.

    Earlier releases stored a single rate as a number, and their runs must still match.
    """
    words = re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value
    if not isinstance(words, list):
        return value
    try:
        rates = list(dict.fromkeys(map(float, words)))
    except (TypeError, ValueError):
        rates = []
    has_leading_zero = any(re.fullmatch(r"0\d*", str(word)) for word in words)
    are_in_range = all(0.001 <= rate < 1e9 for rate in rates)
    if has_leading_zero or not are_in_range or not 0 < len(rates) <= MAX_RATES:
        remedy = "Give requests a second, with a point for decimals: 2.5, or 10,30 for two points."
        raise BadValueError(f"{describe(value)} is not a rate, or a list of them", remedy)
    return rates if len(rates) > 1 else rates[0]


def _keep_from_env(value: object, validate: Callable[[object], str]) -> str:
    """Validate a string, and keep its type if that is FromEnv, which marks the string as secret.

    A sweep against a plain URL has no plan that could record which strings came from `!env`.
    """
    text = validate(value)
    return value if isinstance(value, FromEnv) else text


class Sweep(Schema):
    """A benchmark: the requests to send, and the concurrencies or rates at which to measure."""

    isl: Annotated[_Tokens, _PROMPTS] = 1024
    osl: Annotated[_Tokens, _REQUESTS] = 1024
    concurrency: Annotated[Concurrencies, Tag.EXTENT] = []
    range_ratio: Annotated[float, Field(ge=0, le=1), _PROMPTS] = 0.8
    shared_prefix: Annotated[int, whole_number(0, MAX_TOKENS), _PROMPTS] = 0
    prefix_groups: Annotated[int, whole_number(1, MAX_REQUESTS), _PROMPTS] = 1
    dataset: Annotated[Text | None, Tag.WORKLOAD | Tag.DATASET] = None
    # If this is false, a Mooncake trace is sent in a closed loop, like any other dataset.
    timestamps: Annotated[bool, Tag.WORKLOAD | Tag.DATASET] = True
    turns: Annotated[int, whole_number(1, 1000), _REQUESTS] = 1
    think_time: Annotated[float, Field(ge=0, le=3600), _REQUESTS] = 0
    num_prompts: Annotated[Annotated[int, whole_number(1, MAX_REQUESTS)] | None, _REQUESTS] = None
    warmups: Annotated[Annotated[int, whole_number(0, MAX_REQUESTS)] | None, _SENDING] = None
    # These two, times the concurrency, are the defaults of num_prompts and warmups.
    prompts_per_stream: Annotated[int, whole_number(1, 1000), _REQUESTS] = 10
    warmups_per_stream: Annotated[int, whole_number(0, 1000), _SENDING] = 2
    repeat: Annotated[int, whole_number(1, 1000), Tag.EXTENT] = 1
    retries: Annotated[int, whole_number(0, 100), Tag.EXTENT] = 0
    seed: Annotated[int, whole_number(0, (1 << 32) - 1), Tag.METHOD] = 0
    request_rate: Annotated[
        _Rate | list[_Rate] | None,
        BeforeValidator(_parse_rates, float | str | list[float] | None),
        _REQUESTS,
    ] = None
    endpoint: Annotated[Endpoint, one_of(Endpoint, "an endpoint"), _REQUESTS] = "completions"
    prompts: Annotated[PromptMethod, one_of(PromptMethod, "a prompt method"), _PROMPTS] = "words"
    # If this is true, the seed decides the prompts' text as well as their lengths.
    reuse_prompts: Annotated[bool, _SENDING] = False
    tokenizer: Annotated[Text | None, Tag.METHOD] = None
    # If this is None, the compiler turns the chat template on when the workers use MTP.
    chat_template: Annotated[bool | None, Tag.METHOD] = None
    goodput: Annotated[Annotated[Goodput, LIMITS_FROM_TEXT] | None, Tag.JUDGING] = None
    # The sweep searches for the highest concurrency that meets these limits.
    find: Annotated[Annotated[Slo, LIMITS_FROM_TEXT] | None, Tag.EXTENT] = None
    slo: Annotated[Annotated[Slo, LIMITS_FROM_TEXT] | None, Tag.EXTENT] = None
    tags: Annotated[Words, Tag.EXTENT] = []
    trace: Annotated[Text | None, _TRACE] = None  # AGENTX, or the path of a trace to replay.
    duration: Annotated[Seconds, _TRACE] = 3600
    aiperf_args: Annotated[list[Annotated[Text, WrapValidator(_keep_from_env)]], _TRACE] = []
    # If this is false, each request opens a new connection, and its latencies include that.
    keep_alive: Annotated[bool, _SENDING] = True
    stall_timeout: Annotated[Seconds, Tag.EXTENT] = 300
    processes: Annotated[Annotated[int, whole_number(1, 256)] | None, Tag.CLIENT] = None
    client_host: Annotated[Text | None, Tag.CLIENT] = None
    canary: Annotated[Canary, Tag.JUDGING] = Canary()
    expected: Annotated[list[Expected], Tag.JUDGING] = []
    # The sweep stops if the server is this many times slower than `expected`.
    shortfall: Annotated[float, Field(gt=1), Tag.JUDGING] = 2

    @property
    def kind(self) -> Tag:
        """The kind of workload: a replayed trace, a dataset, or random prompts."""
        if self.trace:
            return Tag.REPLAY
        return Tag.DATASET if self.dataset else Tag.RANDOM

    @property
    def has_own_lengths(self) -> bool:
        """Whether the requests' lengths come from a dataset or a trace, and not from `isl`."""
        return self.kind != Tag.RANDOM

    @property
    def rates(self) -> list[float]:
        """The request rates to sweep over, or an empty list if there is only one rate or none."""
        return self.request_rate if isinstance(self.request_rate, list) else []

    @property
    def points(self) -> int:
        """The number of measurements: one for each concurrency, request rate and repeat."""
        return len(self.concurrency) * max(len(self.rates), 1) * self.repeat

    def values_tagged(self, wanted: Tag) -> dict[str, Any]:
        """Return, as JSON data, the sweep's keys that have any of the `wanted` tags.

        A key that does not apply to this kind of workload is left out, as `isl` is for a replay.
        """
        keys = set()
        for key, field in Sweep.model_fields.items():
            tags = _tags_of(field)
            applies = self.kind in tags or not tags & _ALL_KINDS
            if tags & wanted and applies:
                keys.add(key)
        return self.model_dump(mode="json", include=keys)

    @property
    def workload(self) -> str:
        """A few words about the workload for a heading, such as "1024 in, 1024 out"."""
        if self.trace:
            return f"replay of {self.trace} for {self.duration:g} s"
        return PurePath(self.dataset).name if self.dataset else f"{self.isl} in, {self.osl} out"

    @property
    def description(self) -> str:
        """The workload in words, followed by each workload setting that is not at its default."""
        defaults = Sweep().model_dump(mode="json")
        omitted = {"isl", "osl", "trace", "duration", "num_prompts", "dataset"}
        if self.rates:
            omitted.add("request_rate")
        phrases = [self.workload]
        for key, value in self.values_tagged(Tag.WORKLOAD).items():
            if key not in omitted and value != defaults[key]:
                text = f"{value:g}" if isinstance(value, float) else value
                phrases.append(_PHRASES.get(key, f"{key} {{}}").format(text))
        return ", ".join(phrases)

    def measured_count(self, concurrency: int) -> int:
        """Return how many requests to measure at this concurrency."""
        return self.num_prompts or self._round_to_turns(self.prompts_per_stream) * concurrency

    def warmup_count(self, concurrency: int) -> int:
        """Return how many requests to send and discard before measuring at this concurrency."""
        if self.warmups is not None:
            return self.warmups
        return self._round_to_turns(self.warmups_per_stream) * concurrency

    def _round_to_turns(self, requests: int) -> int:
        """Round one stream's number of requests up to a whole number of conversations.

        Otherwise some streams would be idle at the end of the measurement.
        """
        return math.ceil(requests / self.turns) * self.turns


def _tags_of(field: FieldInfo) -> Tag:
    (tags,) = (annotation for annotation in field.metadata if isinstance(annotation, Tag))
    return tags


class SizedFor(Schema):
    """A workload to size the servers' limits for, even if the sweep itself is smaller."""

    concurrency: Annotated[int, whole_number(1, MAX_CONCURRENCY)] | None = None
    isl: _Tokens | None = None
    osl: _Tokens | None = None

    def grown_to_fit(self, sweep: Sweep) -> Self:
        """Return these sizes, each raised to the sweep's value if the sweep's is larger."""
        return type(self)(
            concurrency=max([*sweep.concurrency, self.concurrency or 0]) or None,
            isl=max(sweep.isl, self.isl or 0),
            osl=max(sweep.osl, self.osl or 0),
        )


class Eval(Schema):
    """A test of the model's accuracy with lm-eval, and the score that is needed to pass it."""

    task: Text = "gsm8k"  # The name of an lm-eval task, or the path of a task's YAML file.
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    metric: Text | None = None  # The score that the threshold applies to.
    limit: Annotated[int, whole_number(1, MAX_REQUESTS)] | None = None  # The most samples to use.
    max_tokens: _Tokens | None = None
