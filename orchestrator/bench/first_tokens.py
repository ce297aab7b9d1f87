"""Counts the tokens that had arrived with an answer's first text, which TPOT must leave out.

InferenceX's TPOT assumes that there was one. Servers can count each chunk's tokens if a request has
`continuous_usage_stats`, but SGLang's and vLLM's routers drop that option and ATOM ignores it. So
orch does not ask for it, and tokenizes the first chunk's text after the load has ended.
"""

from orchestrator.bench.load.messages import Outcome
from orchestrator.bench.tokenization.vocabulary import Vocabulary

# While the extra tokens are at most one, or this share of the answer, TPOT stays InferenceX's.
TOLERATED_SHARE = 0.01
# Tokenized text may be off by a tenth. Past this share of the answer, that would spoil TPOT.
MOST_ESTIMATED_SHARE = 1 / 3


def tokens_in_first_chunk(outcome: Outcome, vocabulary: Vocabulary) -> int:
    """Return how many tokens the server had sent by the end of its first chunk with text."""
    opening = outcome.opening
    if opening.counted:
        return opening.counted
    if not opening.text:
        return 1
    in_text = max(len(vocabulary.encode(opening.text)), opening.repeats, 1)
    return opening.blank_tokens + in_text


def set_first_tokens(outcome: Outcome, in_first_chunk: int) -> None:
    """Set the outcome's `first_tokens`, or mark it as clumped if they cannot be counted."""
    opening, tokens = outcome.opening, outcome.output_tokens
    if outcome.start == "clumped" or not opening.later_chunks:
        return
    most_possible = max(tokens - opening.later_chunks, 1)  # Each later chunk has a token at least.
    is_exact = bool(opening.counted) or in_first_chunk >= most_possible
    in_first_chunk = min(in_first_chunk, most_possible)
    in_a_later_chunk = (tokens - in_first_chunk) / opening.later_chunks
    arrived = in_first_chunk + round(opening.together * in_a_later_chunk)
    if arrived - 1 <= max(1, TOLERATED_SHARE * tokens):
        return
    if is_exact or in_first_chunk <= MOST_ESTIMATED_SHARE * tokens:
        outcome.first_tokens = min(arrived, tokens - 1)
    else:
        outcome.start = "clumped"
