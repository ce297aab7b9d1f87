"""The requests of one point, with InferenceX's lengths."""

from dataclasses import dataclass

import numpy as np

from orchestrator.bench.messages import Batch, Request, Target
from orchestrator.bench.prompts import inferencex_prompts, word_prompts
from orchestrator.bench.vocabulary import Vocabulary
from orchestrator.config.sweep import Sweep
from orchestrator.diagnostics import InputError


@dataclass(frozen=True)
class Workload:
    warmup: Batch
    measured: Batch


def refuse_unbuildable(sweep: Sweep, vocabulary: Vocabulary) -> None:
    """Tries one request, so that a fault shows before any weights load."""
    if sweep.isl <= (overhead := vocabulary.overhead):
        message = f"an input of {sweep.isl} tokens has no room beside the template's {overhead}"
        raise InputError.of("bad-value", message, "Raise --isl, or pass --no-chat-template.")
    one = sweep.model_copy(update={"num_prompts": 1, "warmups": 0})
    build_workload(one, 1, vocabulary, Target("", ""))


def build_workload(
    sweep: Sweep, concurrency: int, vocabulary: Vocabulary, target: Target, repeat: int = 1
) -> Workload:
    count = sweep.measured_count(concurrency)
    total, overhead = count + sweep.warmup_count(concurrency), vocabulary.overhead

    # InferenceX's generator and order of draws, so that one seed gives both the same lengths.
    draws = np.random.RandomState(sweep.seed)
    inputs, outputs = (
        np.resize(draws.randint(int(most * sweep.range_ratio), most + 1, count).clip(min=1), total)
        for most in (sweep.isl - overhead, sweep.osl)
    )
    # Each point has a text of its own, so a prefix cache has nothing to serve.
    chance = np.random.default_rng([sweep.seed, sweep.isl, sweep.osl, concurrency, repeat])
    if sweep.prompts == "inferencex":
        offsets = draws.randint(0, vocabulary.size, total)
        prompts = inferencex_prompts(inputs, offsets, vocabulary, chance)
    else:
        prompts = word_prompts(inputs, vocabulary, chance)

    requests = [Request(*row) for row in np.column_stack([*prompts[1:], outputs]).tolist()]
    if sweep.request_rate:
        arrivals = chance.exponential(1 / sweep.request_rate, count - 1).cumsum().tolist()
        for request, due in zip(requests[1:count], arrivals, strict=True):
            request.due = due
    warmup, measured = (
        Batch(target, prompts.corpus, vocabulary.before, vocabulary.after, part, concurrency)
        for part in (requests[count:], requests[:count])
    )
    return Workload(warmup, measured)
