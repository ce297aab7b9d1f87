"""Random prompts that share a prefix, or that are the turns of a conversation."""

import math
from collections.abc import Iterator

import numpy as np

from orchestrator.bench.load.messages import Request
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.bench.traffic.batches import Batches, chances, schedule
from orchestrator.bench.traffic.prompts import Words
from orchestrator.bench.traffic.script import Message, Piece, Script, Turn
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target


def room_for_a_turn(sweep: Sweep, vocabulary: Vocabulary) -> int:
    """The prefix and the earlier turns all count within `isl`. The questions share the rest."""
    ends = (vocabulary.after, vocabulary.before)
    answer = sweep.osl + sum(len(vocabulary.encode(end or "\n\n")) for end in ends)
    taken = vocabulary.overhead + sweep.shared_prefix + (sweep.turns - 1) * answer
    if (room := (sweep.isl - taken) // sweep.turns) < 1:
        parts = {"the shared prefix": sweep.shared_prefix, "earlier answers": sweep.turns - 1}
        named = " and ".join(name for name, count in parts.items() if count)
        message = f"an input of {sweep.isl} tokens has no room beside the {taken} of {named}"
        remedy = f"They count within --isl, so give at least {taken + sweep.turns}."
        raise InputError.of("bad-value", message, remedy, Origin("sweep.isl"))
    return room


def conversation_batches(
    sweep: Sweep, concurrency: int, vocabulary: Vocabulary, target: Target, repeat: int
) -> Batches:
    counts = (sweep.warmup_count(concurrency), sweep.measured_count(concurrency))
    room, draws = room_for_a_turn(sweep, vocabulary), np.random.default_rng(sweep.seed)
    # range_ratio is of the whole input, so it takes as many tokens off as it would without sharing.
    least = max(room - int((1 - sweep.range_ratio) * sweep.isl / sweep.turns), 1)
    total = sum(math.ceil(count / sweep.turns) for count in counts)
    questions = draws.integers(least, room + 1, (total, sweep.turns)).tolist()
    answers = draws.integers(
        max(int(sweep.osl * sweep.range_ratio), 1), sweep.osl + 1, (total, sweep.turns)
    ).tolist()

    seeded, chance = chances(sweep, concurrency, repeat)
    groups = min(sweep.prefix_groups, total)
    starts = groups + 2 * total * sweep.turns
    words, script = (
        Words(starts + max(sweep.isl, sweep.osl), vocabulary, chance),
        Script(vocabulary, target, sweep.think_time),
    )
    script.add(words.text)
    unused = iter(chance.permutation(starts).tolist())  # No two pieces start at the same word.

    def new(length: int) -> Piece:
        return Piece(*words.slice(next(unused), length))

    prefixes = [[new(sweep.shared_prefix)] * bool(sweep.shared_prefix) for _ in range(groups)]

    def turns_of(number: int) -> Iterator[Turn]:
        before, opening = list[Message](), prefixes[number % groups]
        for question, answer in zip(questions[number], answers[number], strict=True):
            yield Turn([*before, Message("user", [*opening, new(question)])], answer)
            before, opening = [Message("assistant", [new(answer)])], []

    def requests(numbers: range, count: int) -> list[Request]:
        return [request for n in numbers for request in script.requests(turns_of(n))][:count]

    # The measured ones draw first, so that their lengths do not depend on the warm-up.
    measuring = math.ceil(counts[1] / sweep.turns)
    warmup = requests(range(measuring, total), counts[0])
    measured = requests(range(measuring), counts[1])
    schedule(measured, sweep, seeded)
    return Batches(script.batch(warmup, concurrency), script.batch(measured, concurrency))
