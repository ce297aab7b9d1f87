"""Makes the requests of one point from a Mooncake trace.

The prompts are random words, with the trace's lengths, shared blocks and arrival times.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.bench.traffic.batches import (
    Batches,
    ConversationBuilder,
    Message,
    RandomText,
    Turn,
    random_generators,
    schedule_arrivals,
)
from orchestrator.bench.traffic.dataset_file import TraceRow
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target

USUAL_BLOCK_TOKENS = 512
_LARGER_BLOCKS = (1024, 2048, 4096)


def trace_rate(rows: Sequence[TraceRow]) -> float | None:
    """Return the trace's mean requests a second, or None if its timestamps are missing or equal."""
    times = [row.timestamp for row in rows if row.timestamp is not None]
    if len(times) < len(rows):
        return None
    seconds = (max(times) - min(times)) / 1000
    return (len(rows) - 1) / seconds if seconds else None


def block_tokens(rows: Sequence[TraceRow]) -> int:
    """Infer a Mooncake trace's block size: how many prompt tokens each of its hash ids covers."""
    rows = [row for row in rows if len(row.hash_ids) > 1]  # One block may be of any larger size.
    if not rows:
        return USUAL_BLOCK_TOKENS
    for size in _LARGER_BLOCKS:
        # Ids may also name only a prompt's first blocks, so a larger size needs strong evidence.
        counts = [len(row.hash_ids) for row in rows if _has_blocks_of(row, size)]
        if len(counts) >= 0.9 * len(rows) and len(set(counts)) >= 3:
            return size
    return statistics.median_high(map(_implied_block_tokens, rows))


def _has_blocks_of(row: TraceRow, size: int) -> bool:
    return math.ceil(row.input_length / size) == len(row.hash_ids)


def _implied_block_tokens(row: TraceRow) -> int:
    """Return the tokens per hash id that one request of a Mooncake trace implies.

    That is USUAL_BLOCK_TOKENS, or a smaller power of two if the prompt is too short for its ids.
    """
    blocks = len(row.hash_ids)
    if (blocks - 1) * USUAL_BLOCK_TOKENS < row.input_length:
        return USUAL_BLOCK_TOKENS
    return 1 << max(math.ceil(math.log2(row.input_length / blocks)), 0)


def trace_batches(
    rows: Sequence[TraceRow],
    sweep: Sweep,
    concurrency: int,
    vocabulary: Vocabulary,
    target: Target,
    repeat: int,
) -> Batches:
    """Return one point's requests, one for each row of the trace.

    The warm-up is empty, since it would fill the cache with what the trace should first compute.
    """
    arrival_rng, text_rng = random_generators(sweep, concurrency, repeat)
    block_size = block_tokens(rows)
    overhead = vocabulary.overhead
    # Each distinct block, and each row's remainder, starts at a word of its own in one random text.
    span_count = len({block for row in rows for block in row.hash_ids}) + len(rows)
    text = RandomText(span_count + max(row.input_length for row in rows), vocabulary, text_rng)
    builder = ConversationBuilder(vocabulary, target, think_time=0)
    builder.add_bytes(text.text)
    unused_words = iter(text_rng.permutation(span_count).tolist())
    first_word_of: dict[int, int] = defaultdict(lambda: next(unused_words))

    def turn_of(row: TraceRow) -> Turn:
        length = max(row.input_length - overhead, 1)
        spans = [
            text.span(first_word_of[block], min(block_size, length - offset))
            for block, offset in zip(row.hash_ids, range(0, length, block_size), strict=False)
        ]
        if remainder := length - sum(span.tokens for span in spans):
            spans.append(text.span(next(unused_words), remainder))
        return Turn([Message("user", spans)], max(row.output_length, 1))

    rate = trace_rate(rows) if sweep.timestamps else None
    if rate:
        rows = sorted(rows, key=lambda row: row.timestamp or 0)
    requests = [builder.requests([turn_of(row)])[0] for row in rows]
    if rate:
        # A request rate plays the same trace faster or slower.
        stretch = rate / sweep.request_rate if isinstance(sweep.request_rate, float | int) else 1
        start_ms = rows[0].timestamp or 0
        for request, row in zip(requests, rows, strict=True):
            request.due = ((row.timestamp or 0) - start_ms) / 1000 * stretch
    else:
        schedule_arrivals(requests, sweep, arrival_rng)
    return Batches(builder.batch([], concurrency), builder.batch(requests, concurrency))
