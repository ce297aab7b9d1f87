"""The random requests of one point, with InferenceX's lengths."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.bench.load.messages import Batch, Request
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.bench.traffic.prompts import inferencex_prompts, word_prompts
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target

NEW_TOKENS = 4  # at the start of an inferencex prompt, after which a prefix cache matches nothing

Chance = np.random.Generator


@dataclass(frozen=True)
class Batches:
    warmup: Batch
    measured: Batch


def refuse_unbuildable(sweep: Sweep, vocabulary: Vocabulary) -> None:
    """Tries one request, so that a fault shows before any weights load."""
    if sweep.isl <= (overhead := vocabulary.overhead):
        message = f"an input of {sweep.isl} tokens has no room beside the template's {overhead}"
        raise InputError.of("bad-value", message, "Raise --isl, or pass --no-chat-template.")
    one = sweep.model_copy(update={"num_prompts": 1, "warmups": 0, "request_rate": None})
    build_batches(one, 1, vocabulary, Target("", ""))


def build_batches(
    sweep: Sweep, concurrency: int, vocabulary: Vocabulary, target: Target, repeat: int = 1
) -> Batches:
    count = sweep.measured_count(concurrency)
    total, overhead = count + sweep.warmup_count(concurrency), vocabulary.overhead

    # InferenceX's generator and order of draws, so that one seed gives both the same lengths.
    draws = np.random.RandomState(sweep.seed)
    inputs, outputs = (
        np.resize(draws.randint(int(most * sweep.range_ratio), most + 1, count).clip(min=1), total)
        for most in (sweep.isl - overhead, sweep.osl)
    )
    seeded, chance = chances(sweep, concurrency, repeat)
    if sweep.prompts == "inferencex" and vocabulary.tokenizer:  # A rehearsal has only words.
        offsets = draws.randint(0, vocabulary.size, total)
        new_tokens = 0 if sweep.reuse_prompts else NEW_TOKENS
        prompts = inferencex_prompts(inputs, offsets, new_tokens, vocabulary, chance)
    else:
        prompts = word_prompts(inputs, vocabulary, chance)

    requests = [Request(*row) for row in np.column_stack([*prompts[1:], outputs]).tolist()]
    schedule(requests[:count], sweep, seeded)
    warmup, measured = (
        Batch(target, prompts.corpus, vocabulary.before, vocabulary.after, part, concurrency)
        for part in (requests[count:], requests[:count])
    )
    return Batches(warmup, measured)


def chances(sweep: Sweep, concurrency: int, repeat: int) -> tuple[Chance, Chance]:
    """Gives the source of what follows the seed, and that of the prompts' text."""
    seeded = np.random.default_rng([sweep.seed, sweep.isl, sweep.osl, concurrency, repeat])
    # A prefix cache may outlive any number of commands, so by default no text is ever sent twice.
    return seeded, seeded if sweep.reuse_prompts else np.random.default_rng()


def schedule(requests: Sequence[Request], sweep: Sweep, seeded: Chance) -> None:
    """At a set rate, conversations begin as a Poisson process.

    The gaps are scaled to that very rate, which a hundred draws would miss by a tenth.
    """
    if isinstance(rate := sweep.request_rate, float | int):
        later = [request for request in requests if request.pause is None][1:]
        times = seeded.exponential(size=len(later)).cumsum()
        for request, time in zip(later, times, strict=True):
            request.due = float(time / times[-1] * len(later) / rate)


def short_request(
    sweep: Sweep, vocabulary: Vocabulary, target: Target, words: int, osl: int
) -> Batch:
    """One request to the sweep's endpoint, which probes the server apart from the load."""
    sizes = {"isl": vocabulary.overhead + words, "osl": osl, "num_prompts": 1, "warmups": 0}
    probe = sweep.model_copy(update=sizes | {"range_ratio": 1, "prompts": "words"})
    return build_batches(probe, 1, vocabulary, target).measured
