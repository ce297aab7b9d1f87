"""The requests of one point, with InferenceX's lengths."""

from dataclasses import dataclass

import numpy as np

from orchestrator.bench.messages import Batch, Request, Target
from orchestrator.bench.vocabulary import Vocabulary
from orchestrator.diagnostics import InputError
from orchestrator.plan import Sweep

_VERIFIED_PROMPTS = 4


@dataclass(frozen=True)
class Workload:
    warmup: Batch
    measured: Batch


def build_workload(
    sweep: Sweep, concurrency: int, vocabulary: Vocabulary, target: Target, repeat: int = 1
) -> Workload:
    count = sweep.num_prompts or 10 * concurrency
    warmups = 2 * concurrency if sweep.warmups is None else sweep.warmups
    overhead = vocabulary.overhead
    if sweep.isl <= overhead:
        message = f"an input of {sweep.isl} tokens has no room beside the template's {overhead}"
        raise InputError.of("bad-value", message, "Raise --isl, or pass --no-chat-template.")

    # InferenceX's generator and order of draws, so that one seed gives both the same lengths.
    lengths = np.random.RandomState(sweep.seed)
    words, outputs = (
        lengths.randint(int(longest * sweep.range_ratio), longest + 1, count).clip(min=1)
        for longest in (sweep.isl - overhead, sweep.osl)
    )
    words, outputs = np.resize(words, count + warmups), np.resize(outputs, count + warmups)

    # Each prompt is a slice of one random text. No two start at the same word, and each point has
    # a text of its own, so a prefix cache has nothing to serve.
    text = np.random.default_rng([sweep.seed, sweep.isl, sweep.osl, concurrency, repeat])
    starts = text.permutation(count + warmups)
    pieces = [f" {word}".encode() for word in vocabulary.words]
    drawn = [pieces[i] for i in text.integers(len(pieces), size=count + warmups + sweep.isl)]
    offsets = np.cumsum([0, *map(len, drawn)])
    columns = (offsets[starts], offsets[starts + words], words + overhead, outputs)
    requests = [Request(*row) for row in np.column_stack(columns).tolist()]

    corpus = b"".join(drawn)
    warmup, measured = (
        Batch(target, corpus, vocabulary.before, vocabulary.after, part, concurrency)
        for part in (requests[count:], requests[:count])
    )
    _verify_lengths(measured, vocabulary)
    return Workload(warmup, measured)


def _verify_lengths(batch: Batch, vocabulary: Vocabulary) -> None:
    for request in batch.requests[:_VERIFIED_PROMPTS]:
        prompt = batch.before + batch.corpus[request.start : request.end].decode() + batch.after
        if (counted := vocabulary.count(prompt)) != request.input_tokens:
            raise InputError.of(
                "bad-tokenizer",
                f"{vocabulary.name} makes {counted} tokens of a prompt of {request.input_tokens}",
                "It merges words, so lengths would be wrong. Name another with --tokenizer.",
            )
