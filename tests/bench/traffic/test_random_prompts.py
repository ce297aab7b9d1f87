import json
from dataclasses import replace

import numpy as np
import pytest

from orchestrator.bench.tokenization.lookup import find_vocabulary
from orchestrator.bench.tokenization.vocabulary import simulated_vocabulary
from orchestrator.bench.traffic.random_prompts import random_batches
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target
from tests.support.system import ROOT
from tests.support.tokenizer import WORDS, write_tokenizer

RECORDED = ROOT.parent / "shared" / "data" / "result-raw.json"


def workload(concurrency, vocabulary=None, **sweep):
    vocabulary = vocabulary or simulated_vocabulary()
    target = Target("http://localhost", "model")
    return random_batches(Sweep(**sweep), concurrency, vocabulary, target)


def prompts(batch):
    return [
        batch.before + batch.corpus[r.start : r.end].decode() + batch.after for r in batch.requests
    ]


def test_ten_times_the_concurrency_after_twice_as_many_warm_ups():
    made = workload(64, isl=100, osl=10)
    assert (len(made.measured.requests), len(made.warmup.requests)) == (640, 128)
    assert {request.input_tokens for request in made.measured.requests} == set(range(80, 101))
    assert {request.output_tokens for request in made.measured.requests} == {8, 9, 10}


@pytest.mark.skipif(not RECORDED.exists(), reason="the recorded result is not beside the checkout")
def test_the_lengths_are_those_that_inferencex_draws():
    # It was recorded with a chat template of 30 tokens.
    vocabulary = replace(simulated_vocabulary(), before="word " * 30)
    recorded, requests = json.loads(RECORDED.read_text()), workload(8, vocabulary).measured.requests
    assert [request.output_tokens for request in requests] == recorded["output_lens"]
    assert [request.input_tokens for request in requests] == recorded["input_lens"]


def test_no_two_prompts_of_a_sweep_share_a_prefix():
    batches = [batch for c in (8, 16) for batch in vars(workload(c)).values()]
    starts = [tuple(prompt.split()[:5]) for batch in batches for prompt in prompts(batch)]
    assert len(set(starts)) == len(starts) == 12 * (8 + 16)


@pytest.mark.parametrize("chat_template", [False, True])
def test_every_prompt_has_its_stated_length(tmp_path, chat_template):
    vocabulary = find_vocabulary(
        str(write_tokenizer(tmp_path)), "always" if chat_template else "never"
    )
    assert sorted(vocabulary.words) == WORDS
    batch = workload(4, vocabulary, isl=50, range_ratio=1).measured
    assert {len(vocabulary.encode(prompt)) for prompt in prompts(batch)} == {50}
    assert all(prompt.startswith("<s>U\n") == chat_template for prompt in prompts(batch))


def test_inferencex_prompts_are_runs_of_ids_whose_stated_length_is_true(tmp_path):
    vocabulary = find_vocabulary(str(write_tokenizer(tmp_path)), "never")
    batch = workload(2, vocabulary, isl=200, prompts="inferencex", reuse_prompts=True).measured
    texts = [json.loads(f'"{prompt}"') for prompt in prompts(batch)]
    assert all("cdefghijklm" in text for text in texts)
    words = [request.input_tokens for request in workload(2, vocabulary, isl=200).measured.requests]
    assert [len(vocabulary.encode(text)) for text in texts] == words


@pytest.mark.parametrize("method", ["words", "inferencex"])
@pytest.mark.parametrize("reuse", [False, True])
def test_only_the_lengths_follow_the_seed_unless_the_text_is_asked_to(tmp_path, method, reuse):
    vocabulary = find_vocabulary(str(write_tokenizer(tmp_path)), "never")
    sweep = {"isl": 200, "prompts": method, "reuse_prompts": reuse, "request_rate": 5}
    a, b = (workload(1, vocabulary, **sweep).measured for _ in range(2))
    for key in ("output_tokens", "due"):
        assert [getattr(r, key) for r in a.requests] == [getattr(r, key) for r in b.requests]
    # Decoding a run of ids can leave its count a token out.
    assert [r.input_tokens for r in a.requests] == pytest.approx(
        [r.input_tokens for r in b.requests], abs=4
    )
    assert ([x[:12] for x in prompts(a)] == [x[:12] for x in prompts(b)]) is reuse


def test_arrivals_at_a_rate_are_poisson():
    made = workload(1, num_prompts=20_000, request_rate=50, isl=8)
    gaps = np.diff([request.due for request in made.measured.requests])
    assert (gaps.mean(), gaps.std()) == pytest.approx((1 / 50, 1 / 50), rel=0.03)


def test_a_tokenizer_that_cannot_be_used_names_the_option(tmp_path):
    with pytest.raises(InputError, match=r"no tokenizer\.json or tiktoken\.model\n.*--tokenizer"):
        find_vocabulary(str(tmp_path), "never")
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="cannot be read"):
        find_vocabulary(str(tmp_path), "never")


def test_a_short_point_has_just_the_rate_that_was_asked_for():
    requests = workload(1, num_prompts=21, request_rate=4, isl=8).measured.requests
    assert requests[-1].due == pytest.approx(5)
