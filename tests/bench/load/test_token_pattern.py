"""A chunk that skips the parsers is timed exactly as one that goes through them."""

import asyncio
import itertools
import json
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.bench.load import connection, token_pattern
from orchestrator.bench.load.stream import Stream
from tests.support.streams import CHUNKED, DONE, END, chunk, usage


def sent(text="a", finish=None, escaped=False, **more):
    choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish}
    content = {"id": "cmpl-1", "created": 17, "choices": [choice], "usage": None} | more
    return f"data: {json.dumps(content, ensure_ascii=escaped)}\n\n".encode()


@pytest.mark.parametrize(
    ("data", "is_alike"),
    [
        (chunk(sent("é\n", id="other", created=1.5e9)), True),
        (chunk(sent("é", escaped=True)), True),
        (chunk(sent("")), False),
        (chunk(sent(finish="abort")), False),
        (chunk(sent(usage={"completion_tokens": 1})), False),
        (chunk(sent(error="lost")), False),
        (chunk(sent()) * 2, False),
        (chunk(sent() * 2), False),
        (chunk(sent())[:-1], False),
    ],
)
def test_only_one_whole_token_of_the_same_form_is_recognised(data, is_alike):
    assert bool(token_pattern.matcher_for(sent())(data)) is is_alike


TEXTS = st.sampled_from(["a", "b", "c", "", '"', "\\", '","x":"', "}\n\n\r\n"]) | st.text(
    max_size=3
)
NEWS = [sent(finish="abort"), sent(error="lost"), b": ping\n\n"]


@settings(max_examples=300)
@given(st.lists(st.builds(sent, TEXTS) | st.sampled_from([sent()] * 30 + NEWS)), st.data())
def test_the_outcome_is_that_of_parsing_every_event(events, data):
    events = [*events, usage(len(events)), DONE]
    ends = list(itertools.accumulate(len(chunk(each)) for each in events))
    whole = b"".join(map(chunk, events)) + END
    joined = data.draw(st.sets(st.sampled_from(ends), max_size=3))
    edges = sorted({0, len(whole), *ends, *data.draw(st.sets(st.integers(0, len(whole))))} - joined)

    async def received():
        made = connection.Connection()
        made.connection_made(Mock())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(connection, "perf_counter", lambda: now)
            now = 0
            outcome = made.request([], len(events) - 2)
            made.data_received(CHUNKED)
            for start, now in itertools.pairwise(edges):  # a read's time is where it ends
                made.data_received(whole[start:now])
        return await outcome, made.stream.gaps

    plain = Stream(len(events) - 2, 0)
    for event, end in zip(events, ends, strict=True):
        plain.feed(event, next(edge for edge in edges if edge >= end - len(b"\r\n")))
    assert asyncio.run(received()) == (plain.finish(len(whole), is_whole=True), plain.gaps)
