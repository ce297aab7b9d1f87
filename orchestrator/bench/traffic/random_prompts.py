"""Makes random prompts of set lengths: single ones as InferenceX does, or whole conversations."""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.bench.load.messages import Batch, Request
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.bench.traffic.batches import (
    Batches,
    ConversationBuilder,
    Message,
    RandomText,
    Rng,
    Span,
    Turn,
    random_generators,
    schedule_arrivals,
)
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target

# An "inferencex" prompt starts with this many random tokens, so that no prefix cache matches it.
RANDOM_PREFIX_TOKENS = 4
_VERIFIED_PROMPTS = 4
_MAX_CORRECTIONS = 10

_Integers = NDArray[np.int64]


def check_prompt_length(sweep: Sweep, vocabulary: Vocabulary) -> None:
    """Raise InputError if this tokenizer cannot make a prompt of the sweep's input length."""
    overhead = vocabulary.overhead
    if sweep.isl <= overhead:
        message = (
            f"an input of {sweep.isl} tokens is too short, because the chat template alone uses "
            f"{overhead}"
        )
        raise InputError.of("bad-value", message, "Raise --isl, or pass --no-chat-template.")
    one_request = sweep.model_copy(update={"num_prompts": 1, "warmups": 0, "request_rate": None})
    random_batches(one_request, 1, vocabulary, Target("", ""))


def random_batches(
    sweep: Sweep, concurrency: int, vocabulary: Vocabulary, target: Target, repeat: int = 1
) -> Batches:
    """Return one point's requests, each a random prompt that shares nothing with the others."""
    measured_count = sweep.measured_count(concurrency)
    total = measured_count + sweep.warmup_count(concurrency)
    # This is InferenceX's generator and order of draws, so that a seed gives the same lengths.
    inferencex_rng = np.random.RandomState(sweep.seed)

    def draw_lengths(longest: int) -> _Integers:
        lengths = inferencex_rng.randint(
            int(longest * sweep.range_ratio), longest + 1, measured_count
        )
        return np.resize(lengths.clip(min=1), total)  # The warm-up repeats the measured lengths.

    input_lengths = draw_lengths(sweep.isl - vocabulary.overhead)
    output_lengths = draw_lengths(sweep.osl)
    arrival_rng, text_rng = random_generators(sweep, concurrency, repeat)
    # A simulation has no tokenizer, so its prompts are always words.
    if sweep.prompts == "inferencex" and vocabulary.tokenizer:
        first_ids = inferencex_rng.randint(0, vocabulary.size, total)
        random_tokens = 0 if sweep.reuse_prompts else RANDOM_PREFIX_TOKENS
        prompts = _inferencex_prompts(input_lengths, first_ids, random_tokens, vocabulary, text_rng)
    else:
        prompts = _word_prompts(input_lengths, vocabulary, text_rng)

    rows = np.column_stack([prompts.starts, prompts.ends, prompts.tokens, output_lengths])
    requests = [Request(*row) for row in rows.tolist()]
    measured, warmup = requests[:measured_count], requests[measured_count:]
    schedule_arrivals(measured, sweep, arrival_rng)

    def batch(part: list[Request]) -> Batch:
        return Batch(target, prompts.corpus, vocabulary.before, vocabulary.after, part, concurrency)

    return Batches(batch(warmup), batch(measured))


def probe_batch(
    sweep: Sweep, vocabulary: Vocabulary, target: Target, words: int, osl: int
) -> Batch:
    """Return a batch of one request, with exactly `words` random words and `osl` output tokens."""
    changes = {
        "isl": vocabulary.overhead + words,
        "osl": osl,
        "num_prompts": 1,
        "warmups": 0,
        "range_ratio": 1,
        "prompts": "words",
    }
    return random_batches(sweep.model_copy(update=changes), 1, vocabulary, target).measured


class _Prompts(NamedTuple):
    """Many prompts, each given as a byte range of one shared text."""

    corpus: bytes  # The text, escaped for JSON.
    starts: _Integers
    ends: _Integers
    tokens: _Integers  # Each prompt's length, with the chat template's tokens.


def _word_prompts(lengths: _Integers, vocabulary: Vocabulary, rng: Rng) -> _Prompts:
    """Make prompts as slices of one random text. Each starts at a different word of it."""
    first_words = rng.permutation(len(lengths))
    text = RandomText(len(lengths) + lengths.max(), vocabulary, rng)
    starts = text.offsets[first_words]
    ends = text.offsets[first_words + lengths]
    tokens = lengths + vocabulary.overhead
    for index in range(min(len(lengths), _VERIFIED_PROMPTS)):
        counted = vocabulary.count_with_template(text.text[starts[index] : ends[index]].decode())
        if counted != tokens[index]:
            raise InputError.of(
                "bad-tokenizer",
                f"{vocabulary.name} makes {counted} tokens of a prompt that should have "
                f"{tokens[index]}",
                "This tokenizer merges tokens across words. Pass --prompts inferencex, which "
                "encodes each prompt.",
            )
    return _Prompts(text.text, starts, ends, tokens)


def _inferencex_prompts(
    lengths: _Integers, first_ids: _Integers, random_tokens: int, vocabulary: Vocabulary, rng: Rng
) -> _Prompts:
    """Make prompts as InferenceX does, by decoding runs of consecutive token ids.

    The first `random_tokens` ids of each run are replaced with random ones. The decoded text may
    encode to another number of tokens, so it is cut or padded until the length is right.
    """
    tokenizer = vocabulary.tokenizer
    assert tokenizer

    def random_ids(count: int) -> list[int]:
        ids: list[int] = rng.integers(vocabulary.size, size=count).tolist()
        return ids

    texts, tokens = [], []
    for index, (length, first_id) in enumerate(zip(lengths.tolist(), first_ids, strict=True)):
        ids = ((first_id + index + np.arange(length)) % vocabulary.size).tolist()
        ids[:random_tokens] = random_ids(min(random_tokens, length))
        for _ in range(_MAX_CORRECTIONS + 1):
            text = tokenizer.decode(ids, skip_special_tokens=False)
            ids = vocabulary.encode(text)
            if len(ids) == length:
                break
            ids = ids[:length] + random_ids(max(length - len(ids), 0))
        texts.append(json.dumps(text, ensure_ascii=False)[1:-1].encode())
        tokens.append(vocabulary.count_with_template(text))
    edges = np.cumsum([0, *map(len, texts)])
    return _Prompts(b"".join(texts), edges[:-1], edges[1:], np.array(tokens))


# ---- Shared prefixes and conversations


def max_question_tokens(sweep: Sweep, vocabulary: Vocabulary) -> int:
    """Return how long each question of a conversation may be. Raise InputError if none fits.

    The shared prefix and the earlier answers count within `isl`. The questions share the rest.
    """
    separators = (vocabulary.after or "\n\n", vocabulary.before or "\n\n")
    answer_tokens = sweep.osl + sum(len(vocabulary.encode(text)) for text in separators)
    taken = vocabulary.overhead + sweep.shared_prefix + (sweep.turns - 1) * answer_tokens
    question_tokens = (sweep.isl - taken) // sweep.turns
    if question_tokens < 1:
        parts = {"the shared prefix": sweep.shared_prefix, "earlier answers": sweep.turns - 1}
        names = " and ".join(name for name, count in parts.items() if count)
        message = (
            f"an input of {sweep.isl} tokens is too short, because {taken} are needed for {names}"
        )
        remedy = f"Those tokens count towards --isl, so raise it to at least {taken + sweep.turns}."
        raise InputError.of("bad-value", message, remedy, Origin("sweep.isl"))
    return question_tokens


def conversation_batches(
    sweep: Sweep, concurrency: int, vocabulary: Vocabulary, target: Target, repeat: int
) -> Batches:
    """Return one point's requests, as random conversations that may begin with a shared prefix."""
    warmup_count = sweep.warmup_count(concurrency)
    measured_count = sweep.measured_count(concurrency)
    # The measured conversations are numbered first, and those of the warm-up follow.
    measured_conversations = math.ceil(measured_count / sweep.turns)
    conversations = measured_conversations + math.ceil(warmup_count / sweep.turns)
    question_lengths, answer_lengths = _draw_turn_lengths(sweep, vocabulary, conversations)

    arrival_rng, text_rng = random_generators(sweep, concurrency, repeat)
    groups = min(sweep.prefix_groups, conversations)
    span_count = groups + 2 * conversations * sweep.turns
    text = RandomText(span_count + max(sweep.isl, sweep.osl), vocabulary, text_rng)
    builder = ConversationBuilder(vocabulary, target, sweep.think_time)
    builder.add_bytes(text.text)
    first_words = iter(text_rng.permutation(span_count).tolist())

    def new_span(length: int) -> Span:
        """Return `length` words of the shared random text, from a starting word not used before."""
        return text.span(next(first_words), length)

    prefixes = [new_span(sweep.shared_prefix) for _ in range(groups)]

    def turns_of(number: int) -> Iterator[Turn]:
        last_answer: list[Message] = []
        prefix = [prefixes[number % groups]] if sweep.shared_prefix else []
        for question, answer in zip(question_lengths[number], answer_lengths[number], strict=True):
            yield Turn([*last_answer, Message("user", [*prefix, new_span(question)])], answer)
            last_answer = [Message("assistant", [new_span(answer)])]
            prefix = []

    def requests_of(numbers: range) -> list[Request]:
        return [request for number in numbers for request in builder.requests(turns_of(number))]

    warmup = requests_of(range(measured_conversations, conversations))[:warmup_count]
    measured = requests_of(range(measured_conversations))[:measured_count]
    schedule_arrivals(measured, sweep, arrival_rng)
    return Batches(builder.batch(warmup, concurrency), builder.batch(measured, concurrency))


def _draw_turn_lengths(
    sweep: Sweep, vocabulary: Vocabulary, conversations: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Draw the lengths of the questions, and of the answers, by conversation and then by turn."""
    longest_question = max_question_tokens(sweep, vocabulary)
    # range_ratio is of the whole input, so it takes as many tokens off as it would without sharing.
    spread = int((1 - sweep.range_ratio) * sweep.isl / sweep.turns)
    shortest_question = max(longest_question - spread, 1)
    shortest_answer = max(int(sweep.osl * sweep.range_ratio), 1)
    rng = np.random.default_rng(sweep.seed)
    shape = (conversations, sweep.turns)
    questions = rng.integers(shortest_question, longest_question + 1, shape)
    answers = rng.integers(shortest_answer, sweep.osl + 1, shape)
    return questions.tolist(), answers.tolist()
