"""The stream parser gives one answer however the bytes are spelt or split."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.bench.load.stream import Stream
from tests.support.streams import DONE, event, token, usage

NOISE = [b": ping\n\n", b"event: message\n", b"id: 7\n", b"\n", b"retry: 5\n\n", b"data:\n\n"]


def timed(*pieces, wanted=2):
    stream = Stream(wanted, sent=0)
    for now, piece in enumerate(pieces, 1):
        stream.feed(piece, now)
    outcome = stream.finish(99, is_whole=True)
    return outcome.failure, outcome.first, outcome.last, list(stream.gaps)


@settings(max_examples=500)
@given(
    texts=st.lists(st.text(min_size=1, max_size=4), min_size=1, max_size=5),
    noise=st.lists(st.sampled_from([b"", *NOISE]), min_size=7, max_size=7),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    field=st.sampled_from([b"data: {", b"data:{", b"data: {\ndata: "]),
    data=st.data(),
)
def test_each_chunk_is_timed_by_the_piece_that_ends_it(texts, noise, newline, field, data):
    events = [*map(token, texts), usage(len(texts)), DONE]
    spelt = [
        (before + each.replace(b"data: {", field, 1)).replace(b"\n", newline)
        for before, each in zip(noise, events, strict=False)
    ]
    whole, ends = b"".join(spelt), list(itertools.accumulate(map(len, spelt)))
    cuts = data.draw(st.sets(st.integers(1, len(whole)) | st.sampled_from(ends), max_size=12))
    edges = sorted({0, *cuts, len(whole)})
    pieces = [whole[start:end] for start, end in itertools.pairwise(edges)]

    # With CRLF, an event has ended once its last CR has come.
    last_bytes = [end - len(newline) + 1 for end in ends[: len(texts)]]
    times = [next(n for n, edge in enumerate(edges) if edge >= last) for last in last_bytes]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert timed(*pieces, wanted=len(texts)) == ("", times[0], times[-1], gaps)


def test_an_empty_first_chunk_is_no_first_token_and_a_bare_finish_is_no_gap():
    def delta(finish=None, **content):
        return event(choices=[{"delta": content, "finish_reason": finish}])

    chunks = [delta(role="assistant", content=""), delta(reasoning_content="a"), delta(content="b")]
    assert timed(*chunks, delta("length"), usage(2), DONE) == ("", 2, 4, [1])


def test_usage_may_ride_on_a_last_chunk_of_many_tokens():
    last = token("b c d", usage={"completion_tokens": 4})
    assert timed(token("a"), last, DONE, wanted=4) == ("", 1, 2, [1])


def test_a_last_event_needs_no_blank_line():
    assert timed(token(), token(), usage(2).rstrip())[0] == ""


def test_tokens_with_no_text_keep_a_stream_alive_only_for_so_long():
    stream = Stream(1000, sent=0)
    for now, text in enumerate(["a", "", "b", *[""] * 12], 1):
        stream.feed(token(text), now)
        stream.fail_if_hung(now, stall_timeout=2)
    assert stream.failure == ""
    stream.fail_if_hung(16, stall_timeout=2)
    assert (stream.failure, stream.detail) == ("stall", "no text for 12 s")


def test_a_chunk_that_only_names_the_role_leaves_the_long_wait_for_the_first_token():
    stream = Stream(1000, sent=0)
    stream.feed(event(choices=[{"delta": {"role": "assistant"}}]), 1)
    stream.fail_if_hung(1700, stall_timeout=300)
    assert stream.failure == ""


@pytest.mark.parametrize("finish", ["abort", "aborted"])
def test_a_stream_that_was_broken_off_fails_by_either_name(finish):
    broken_off = event(choices=[{"text": "", "finish_reason": finish}])
    assert timed(token(), token(), broken_off, usage(2), DONE)[0] == "aborted"
