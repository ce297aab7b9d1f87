import itertools
import json

import pytest

from orchestrator.bench.tokenization.lookup import find_vocabulary
from orchestrator.bench.traffic.random_prompts import conversation_batches
from orchestrator.bench.workloads import workload_of
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target
from tests.support.requests import bodies, shared_length
from tests.support.tokenizer import write_tokenizer


@pytest.fixture
def made(tmp_path):
    def make(**keys):
        sweep = Sweep(**keys)
        vocabulary = find_vocabulary(
            str(write_tokenizer(tmp_path)), workload_of(sweep).template_use
        )
        target = Target("http://localhost", "model", is_chat=sweep.endpoint == "chat")
        return conversation_batches(sweep, 4, vocabulary, target, 1), vocabulary

    return make


@pytest.mark.parametrize("template", [False, True])
def test_a_prefix_counts_within_the_input_and_only_its_group_shares_it(made, template):
    batches, vocabulary = made(chat_template=template, isl=200, shared_prefix=120, prefix_groups=3)
    sent = [vocabulary.encode(body["prompt"]) for body in bodies(batches.measured)]
    assert list(map(len, sent)) == [request.input_tokens for request in batches.measured.requests]
    assert 160 <= min(map(len, sent)) < max(map(len, sent)) <= 200
    before = len(vocabulary.encode(vocabulary.before))
    for (a, one), (b, other) in itertools.combinations(enumerate(sent), 2):
        shared = shared_length(one, other) - before
        assert 120 <= shared < 130 if a % 3 == b % 3 else shared < 10


def test_the_first_use_of_a_prefix_is_not_asked_to_hit(made):
    batches, _ = made(isl=200, shared_prefix=120, prefix_groups=3, warmups=1)
    reusable = [request.reusable_tokens for request in batches.measured.requests]
    assert sorted(reusable) == [0, 0] + [120] * 38


def test_each_turn_begins_with_the_one_before_and_the_last_fits_the_input(made):
    batches, vocabulary = made(isl=300, osl=20, turns=4, think_time=2)
    requests, sent = batches.measured.requests, [b["prompt"] for b in bodies(batches.measured)]
    assert [request.pause for request in requests] == [None, 2, 2, 2] * 12
    assert all(sent[n].startswith(sent[n - 1]) == bool(n % 4) for n in range(1, 40))
    assert [len(vocabulary.encode(text)) for text in sent] == [r.input_tokens for r in requests]
    assert 240 <= max(request.input_tokens for request in requests) <= 300


def test_the_chat_endpoint_gets_the_turns_as_messages(made):
    batches, _ = made(isl=300, osl=20, turns=2, endpoint="chat")
    first, second, *_ = (body["messages"] for body in bodies(batches.measured))
    assert [message["role"] for message in second] == ["user", "assistant", "user"]
    assert json.dumps(first[0]) == json.dumps(second[0])


def test_a_prefix_that_fills_the_input_is_refused_with_the_length_that_would_do(made):
    with pytest.raises(InputError, match=r"shared prefix[\s\S]*at least 201"):
        made(isl=200, shared_prefix=200)
