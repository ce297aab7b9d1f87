import pytest

from orchestrator.bench.load.clumps import classify_start


def buffered(held, tokens, step=0.01, together=0.0):
    return [step * held if n % held == 0 else together for n in range(1, tokens)]


@pytest.mark.parametrize(
    ("ttft", "gaps", "expected"),
    [
        (0.69, buffered(65, 8192), "clumped"),  # TPOT is nearly right, and TTFT is far out
        (60, buffered(65, 128), "clumped"),  # and the reverse
        (0.06, buffered(2, 128), "clumped"),
        (0.5, buffered(20, 128, together=3e-4), "clumped"),  # each chunk is a write of its own
        (0.2, [2e-5] * 15, "clumped"),
        (0.2, [], "clumped"),
        (0.05, [0.01] * 127, "even"),
        (0.01, [3e-4] * 127, "even"),  # a very fast server
        (0.05, [0, *[0.01] * 7], "even"),  # prefill's token comes with decode's first
        (0.05, [0.03, 0, 0] * 40, "even"),  # each speculative step sends an event for each token
        (0.05, [*[0.01] * 10, 5, *[0.01] * 10], "even"),  # another request's prefill
        (30, [0, 0, *[0.02] * 1000], "even"),  # too little to matter
        (1.0, [*[0] * 20, 0.007, *[0.02] * 1000], "held"),  # the router waited for prefill's reply
        (1.0, [*[0] * 20, *[0.04, 0] * 500], "held"),  # and each step then sends two events
        (0.9, [0, 0, 0, 0, 0, 0.054, 0.08], "clumped"),  # the same wait spoils a short answer
    ],
)
def test_only_a_clump_that_moves_a_figure_counts(ttft, gaps, expected):
    assert classify_start(ttft, gaps, tokens=len(gaps) + 2) == expected
