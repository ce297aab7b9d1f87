"""TPOT is the time of one token, however the server puts its tokens into chunks."""

import pytest

from orchestrator.bench.figures import (
    compute_figures,
    set_first_tokens,
    tokens_in_first_chunk,
    tpot,
)
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.load.messages import Batch, Report, Request
from orchestrator.bench.load.stream import Stream
from orchestrator.bench.tokenization.vocabulary import simulated_vocabulary
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target
from tests.support.streams import DONE, event, token, usage

STEP = 0.01


def words(start, end):
    return "".join(f" w{number}" for number in range(start, end))


def answer(sizes, *, text_of=words, held=0, counts=False, before=()):
    """Time a stream whose tokens are made 10 ms apart, and sent in chunks of these sizes.

    No chunk arrives before token number `held` has been made.
    """
    stream, made = Stream(sum(sizes), sent=0), 0
    for piece in before:
        stream.feed(piece, 0.5)
    for size in sizes:
        made += size
        counted = {"usage": {"completion_tokens": made}} if counts else {}
        stream.feed(token(text_of(made - size, made), **counted), 1 + max(made, held) * STEP)
    stream.feed(usage(made) + DONE, 99)
    outcome = stream.finish(99, is_whole=True)
    set_first_tokens(outcome, tokens_in_first_chunk(outcome, simulated_vocabulary()))
    return outcome


def point_of(*outcomes):
    requests = [Request(0, 0, 1, outcome.output_tokens) for outcome in outcomes]
    batch = Batch(Target("http://localhost", "model"), b"", "", "", requests, 1)
    report = Report(list(outcomes), {}, False, 0, 0, 1, 0, 0)
    return compute_figures(Measurement(batch, list(outcomes), reports=[report]), Sweep(), "t")


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param([1] * 64, id="one token a chunk"),
        pytest.param([1, *[100] * 10, 23], id="stream interval 100"),
        pytest.param([1, 7], id="an answer shorter than the interval"),
        pytest.param([1, *[3, 1, 4, 2] * 6], id="MTP"),
        pytest.param([4, *[3, 1, 4, 2] * 100], id="MTP from the first chunk on"),
        pytest.param([2, *[1] * 30], id="prefill's token with decode's first"),
    ],
)
def test_a_usual_stream_keeps_inferencexs_formula(sizes):
    outcome = answer(sizes)
    assert tpot(outcome) == (outcome.last - outcome.first) / (sum(sizes) - 1)
    assert point_of(outcome).bundled == 0


@pytest.mark.parametrize(
    ("sizes", "habits"),
    [
        ([24, *[1] * 40], {}),
        ([60, *[1] * 4], {}),
        ([24, *[3] * 40], {}),
        ([100] * 10, {}),
        ([1] * 200, {"held": 15}),
        ([1, *[10] * 30], {"held": 11}),
        # A tokenizer would merge this text into far fewer tokens than the model wrote.
        ([24, *[1] * 40], {"text_of": lambda start, end: "!" * (end - start)}),
        # The first tokens are special ones, which have no text.
        ([1] * 64, {"text_of": lambda start, end: words(start, end) if start >= 8 else ""}),
        ([60, 2, 2], {"text_of": lambda start, end: "x", "counts": True}),
    ],
)
def test_tokens_that_arrive_with_the_first_text_are_left_out_of_tpot(sizes, habits):
    assert point_of(answer(sizes, **habits)).median_tpot_ms == pytest.approx(10)


def test_a_chunk_that_names_the_role_is_no_token():
    role = event(choices=[{"delta": {"role": "assistant", "content": ""}}])
    assert answer([24, *[3] * 40], before=[role]).first_tokens == 24


def test_tpot_is_unmeasured_if_it_would_rest_on_an_estimate_of_most_of_the_answer():
    point = point_of(answer([60, 2, 2]))
    assert (point.median_tpot_ms, "tpot" in point.unmeasured) == (None, True)


def test_a_few_answers_that_came_in_a_clump_do_not_lower_the_mean():
    point = point_of(answer([1] * 64, held=60), *[answer([1] * 64)] * 4)
    assert (point.clumped, point.mean_tpot_ms) == (1, pytest.approx(10))
