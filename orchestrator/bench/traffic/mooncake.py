"""The requests of one point, from a Mooncake trace: random words, with its blocks and its times."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.bench.traffic.batches import Batches, chances, schedule
from orchestrator.bench.traffic.prompts import Words
from orchestrator.bench.traffic.rows import Traced
from orchestrator.bench.traffic.script import Message, Piece, Script, Turn
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target

USUAL_BLOCK = 512
_LARGER_BLOCKS = (1024, 2048, 4096)


def own_rate(rows: Sequence[Traced]) -> float | None:
    """It is None for a trace whose rows have no times, or all the same one."""
    times = [row.timestamp for row in rows if row.timestamp is not None]
    span = (max(times) - min(times)) / 1000 if len(times) == len(rows) else 0
    return (len(rows) - 1) / span if span else None


def block_tokens(rows: Sequence[Traced]) -> int:
    """Return the size of a block that most rows imply, since a trace does not state it."""
    rows = [row for row in rows if len(row.hash_ids) > 1]  # One block may be of any larger size.
    if not rows:
        return USUAL_BLOCK
    for size in _LARGER_BLOCKS:
        # Ids may also name only a prompt's first blocks, so a larger size needs strong evidence.
        counts = [len(row.hash_ids) for row in rows if _is_cut_into(row, size)]
        if len(counts) >= 0.9 * len(rows) and len(set(counts)) >= 3:
            return size
    return statistics.median_high(map(_implied_block, rows))


def _is_cut_into(row: Traced, block: int) -> bool:
    return math.ceil(row.input_length / block) == len(row.hash_ids)


def _implied_block(row: Traced) -> int:
    """Return the usual size, or a smaller one if the prompt is too short for so many blocks."""
    blocks = len(row.hash_ids)
    if (blocks - 1) * USUAL_BLOCK < row.input_length:
        return USUAL_BLOCK
    return 1 << max(math.ceil(math.log2(row.input_length / blocks)), 0)


def trace_batches(
    rows: Sequence[Traced],
    sweep: Sweep,
    concurrency: int,
    vocabulary: Vocabulary,
    target: Target,
    repeat: int,
) -> Batches:
    """There is no warm-up, as that would fill the cache with what the trace first computes."""
    seeded, chance = chances(sweep, concurrency, repeat)
    block, overhead, script = block_tokens(rows), vocabulary.overhead, Script(vocabulary, target, 0)
    starts = len({each for row in rows for each in row.hash_ids}) + len(rows)
    words = Words(starts + max(row.input_length for row in rows), vocabulary, chance)
    script.add(words.text)
    unused = iter(chance.permutation(starts).tolist())
    first_word: dict[int, int] = defaultdict(lambda: next(unused))

    def turn(row: Traced) -> Turn:
        length = max(row.input_length - overhead, 1)
        places = zip(row.hash_ids, range(0, length, block), strict=False)
        pieces = [
            Piece(*words.slice(first_word[id_], min(block, length - at))) for id_, at in places
        ]
        if rest := length - sum(piece.tokens for piece in pieces):
            pieces.append(Piece(*words.slice(next(unused), rest)))
        return Turn([Message("user", pieces)], max(row.output_length, 1))

    rate = own_rate(rows) if sweep.timestamps else None
    rows = sorted(rows, key=lambda row: row.timestamp or 0) if rate else rows
    requests = list(itertools.chain.from_iterable(script.requests([turn(row)]) for row in rows))
    if rate:  # A rate that is asked for plays the same trace faster or slower.
        stretch = rate / asked if isinstance(asked := sweep.request_rate, float | int) else 1
        for request, row in zip(requests, rows, strict=True):
            request.due = ((row.timestamp or 0) - (rows[0].timestamp or 0)) / 1000 * stretch
    else:
        schedule(requests, sweep, seeded)
    return Batches(script.batch([], concurrency), script.batch(requests, concurrency))
