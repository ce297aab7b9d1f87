import gzip
import json
import os
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.bench.tokenization.vocabulary import simulated_vocabulary
from orchestrator.bench.traffic import dataset, dataset_file
from orchestrator.bench.traffic.dataset import load_dataset
from orchestrator.bench.traffic.dataset_file import TraceRow
from orchestrator.bench.traffic.dialogues import DialogueRequests
from orchestrator.bench.traffic.mooncake import block_tokens, trace_batches
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.overrides import fix_misnamed_dataset
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target
from tests.support.requests import bodies, shared_length

CHAT = Target("http://localhost", "model", is_chat=True)
TRACE = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 7, "hash_ids": [0, 1, 2]},
    {"timestamp": 3000, "input_length": 1200, "output_length": 9, "hash_ids": [0, 1, 3]},
    {"timestamp": 5000, "input_length": 600, "output_length": 1, "hash_ids": [4, 5]},
]


def sharegpt(number):
    said = [f"où est {number} ?", "a b c", 'and "then"?', "d e"]
    pairs = zip(["human", "gpt"] * 2, said, strict=True)
    return {"conversations": [{"from": who, "value": text} for who, text in pairs]}


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def sweep_of(folder, data, name="rows.jsonl", **keys):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return Sweep(dataset=str(folder / name), concurrency=1, warmups=0, **keys)


def sent(sweep, context=None, *, may_be_cached=False):
    dialogues = DialogueRequests(
        load_dataset(sweep).dialogues, sweep, simulated_vocabulary(), context
    )
    return bodies(dialogues.batches(1, CHAT, 1, may_be_cached=may_be_cached).measured)


ROWS = [sharegpt(number) for number in range(12)]
SAVED = {
    "list.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "lines.json": lines(ROWS),
    "windows.jsonl": lines(ROWS).replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.jsonl": lines(ROWS).encode("utf-16"),
    "joined.jsonl": lines(ROWS[:5]).encode("utf-8-sig") + lines(ROWS[5:]).encode("utf-8-sig"),
    "spaced.jsonl": "\n" + lines(ROWS).replace("\n", "  \n\n").rstrip(),
    "packed.jsonl.gz": gzip.compress(lines(ROWS).encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, name, monkeypatch):
    clean = load_dataset(sweep_of(tmp_path, lines(ROWS)))
    monkeypatch.setattr(dataset_file, "CHUNK_CHARACTERS", 37)
    assert load_dataset(sweep_of(tmp_path, SAVED[name], name)) == clean
    assert len(clean.dialogues) == 12


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ('{"prompt": "cut', "not JSON"),
        ("{'prompt': 'python'}", "not JSON"),
        ('{"question": "why"}', "its keys are question"),
        ('{"prompt": 7}', "is not text"),
        ('{"messages": [{"role": "narrator", "content": "x"}]}', "narrator"),
        ('{"prompt": "x", "max_tokens": -1}', '"max_tokens" is not a whole number'),
        ('{"input_length": 0, "output_length": 1}', "one of its values is not valid"),
        ('{"data": [{"prompt": "x"}]}', "must be at the top level of the file"),
        ('{"messages": [{"role": "user", "content": [{"image_url": "x"}]}]}', "an image"),
        (json.dumps(TRACE[0]), "Mooncake"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, said):
    with pytest.raises(InputError, match=rf"rows.jsonl:13: .*{said}"):
        load_dataset(sweep_of(tmp_path, f"{lines(ROWS)}{row}\n{lines(ROWS)}"))


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("", "has no request"),
        (json.dumps(ROWS)[:-1], "ends before its JSON list is closed"),
        ('{"prompt": "é"}'.encode("latin-1"), ":1: .* not UTF-8"),
    ],
)
def test_a_file_that_is_not_whole_is_refused(tmp_path, data, said):
    with pytest.raises(InputError, match=said):
        load_dataset(sweep_of(tmp_path, data))


def test_a_file_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "SPARE_CHARACTERS", 1 << 20)
    sweep = sweep_of(tmp_path, json.dumps([{"prompt": "word " * 4000}] * 2000))
    tracemalloc.start()
    load_dataset(sweep)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < os.path.getsize(sweep.dataset) / 4


def test_an_answer_is_as_long_as_the_rows_own(tmp_path):
    first, second = sent(sweep_of(tmp_path, lines(ROWS[:1]), turns=5, num_prompts=2))
    assert (first["max_tokens"], second["max_tokens"]) == (3, 2)
    assert [each["content"] for each in second["messages"]] == [
        "où est 0 ?",
        "a b c",
        'and "then"?',
    ]


def test_a_row_of_messages_is_one_request_with_its_history(tmp_path):
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": f"text {n}"} for n, role in enumerate(roles)]
    rows = [{"messages": messages, "max_tokens": 77}]
    (body,) = sent(sweep_of(tmp_path, lines(rows), num_prompts=1))
    assert (body["messages"], body["max_tokens"]) == (messages, 77)


@given(st.text(min_size=1).filter(str.strip))
def test_a_prompt_is_sent_as_it_is_written(tmp_path_factory, text):
    sweep = sweep_of(tmp_path_factory.mktemp("rows"), lines([{"prompt": text}]), num_prompts=1)
    assert sent(sweep)[0]["messages"] == [{"role": "user", "content": text}]


def test_a_row_that_a_cache_may_have_seen_begins_differently(tmp_path):
    sweep = sweep_of(tmp_path, lines([{"prompt": "hello there"}]), num_prompts=3)
    both = [*sent(sweep), *sent(sweep, may_be_cached=True)]
    texts = [body["messages"][0]["content"] for body in both]
    assert texts[0] == "hello there"
    assert len(set(texts)) == 6


def test_rows_beyond_the_context_are_left_out(tmp_path):
    sweep = sweep_of(tmp_path, lines([{"prompt": "long " * 500}, {"prompt": "short"}]), osl=8)
    assert all(body["messages"][0]["content"].endswith("short") for body in sent(sweep, 100))
    with pytest.raises(InputError, match="no row fits"):
        sent(sweep, 10)


@pytest.mark.parametrize(
    ("keys", "due"),
    [({}, [0, 2, 4]), ({"request_rate": 2}, [0, 0.5, 1]), ({"timestamps": False}, [0, 0, 0])],
)
def test_a_mooncake_trace_keeps_its_blocks_and_its_times(tmp_path, keys, due):
    sweep, target = sweep_of(tmp_path, lines(TRACE), **keys), Target("http://localhost", "model")
    rows = load_dataset(sweep).trace
    batch = trace_batches(rows, sweep, 4, simulated_vocabulary(), target, 1).measured
    assert [request.due for request in batch.requests] == due
    assert [request.reusable_tokens for request in batch.requests] == [0, 1024, 0]
    words = [body["prompt"].split() for body in bodies(batch)]
    assert list(map(len, words)) == [1100, 1200, 600]
    assert 1024 <= shared_length(*words[:2]) < 1030


def test_a_dataset_that_is_given_as_a_trace_is_read_as_a_dataset(tmp_path):
    path = sweep_of(tmp_path, lines(ROWS)).dataset
    assert fix_misnamed_dataset(Sweep(trace=path)) == {"trace": None, "dataset": path}
    sessions = sweep_of(tmp_path, lines([{"session_id": "a", **TRACE[0]}]), "aiperf.jsonl")
    assert fix_misnamed_dataset(Sweep(trace=sessions.dataset)) == {}


def test_half_an_emoji_does_not_reach_the_tokenizer(tmp_path):
    sweep = sweep_of(tmp_path, '{"prompt": "cut \\ud83d here"}', num_prompts=1)
    assert sent(sweep)[0]["messages"][0]["content"] == "cut ? here"


def test_a_small_point_has_the_files_lengths_and_no_row_twice(tmp_path):
    rows = [{"prompt": f"{n} " + "word " * (2000 if n % 10 else n // 10)} for n in range(1000)]
    texts = [x["messages"][0]["content"] for x in sent(sweep_of(tmp_path, lines(rows), osl=1), 200)]
    assert len(set(texts)) == 10
    assert 40 < sum(len(text.split()) for text in texts) / 10 < 60


def test_a_prompt_may_have_a_system_text_and_a_completion(tmp_path):
    row = {"system": "be brief", "prompt": "why", "completion": "a b c"}
    (body,) = sent(sweep_of(tmp_path, lines([row]), num_prompts=1))
    assert [x["content"] for x in body["messages"]] == ["be brief", "why"]
    assert body["max_tokens"] == 3


UNTIMED = {key: value for key, value in TRACE[1].items() if key != "timestamp"}


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([TRACE[0], UNTIMED, TRACE[2]], ":2: .*has no timestamp"),
        ([UNTIMED, *TRACE], ":1: .*has no timestamp"),
        ([*TRACE, UNTIMED | {"timestamp": None}], ":4: .*has no timestamp"),
        ([*TRACE, UNTIMED | {"timestamp": 1.7e12}, *TRACE], ":4: .*hours after the other rows"),
        (
            [*(row | {"timestamp": 1.7e12} for row in TRACE), UNTIMED | {"timestamp": 0}],
            ":4: .*hours before the other rows",
        ),
    ],
)
def test_one_odd_timestamp_does_not_change_how_a_whole_trace_is_sent(tmp_path, rows, said):
    closed_loop = sweep_of(tmp_path, lines(rows), timestamps=False)
    assert len(load_dataset(closed_loop).trace) == len(rows)
    with pytest.raises(InputError, match=said):
        load_dataset(closed_loop.model_copy(update={"timestamps": True}))


@pytest.mark.parametrize("times", [[0, 600_000], [0, 7_200_000, 14_400_000], [0, 0, 0]])
def test_a_sparse_trace_or_a_burst_has_no_odd_timestamp(tmp_path, times):
    rows = [UNTIMED | {"timestamp": time} for time in times]
    assert len(load_dataset(sweep_of(tmp_path, lines(rows))).trace) == len(times)


@pytest.mark.parametrize("block", [16, 64, 512])
@pytest.mark.parametrize("odd_ids", [[[7]], [[7, 8]], [[7], list(range(5000))]])
def test_an_odd_row_does_not_change_the_size_of_every_block(block, odd_ids):
    rows = [TraceRow(count * block - 3, 1, tuple(range(count))) for count in range(2, 9)]
    assert block_tokens([*rows, *(TraceRow(5000, 1, tuple(ids)) for ids in odd_ids)]) == block


def test_blocks_are_larger_than_usual_only_if_rows_of_many_lengths_show_it():
    assert block_tokens([TraceRow(n * 1024 - 3, 1, tuple(range(n))) for n in range(2, 9)]) == 1024
    assert block_tokens([TraceRow(2000, 1, (0, n)) for n in range(1, 9)]) == 512


@pytest.mark.parametrize(
    ("row", "digest"),
    [
        ({"prompt": "où?", "max_tokens": 3}, "9c1f2a250065e63f"),
        (
            {"input_length": 9, "output_length": 2, "hash_ids": [1], "timestamp": 5},
            "99de49c111b4df08",
        ),
    ],
)
def test_a_file_has_the_digest_that_earlier_releases_stored_for_it(tmp_path, row, digest):
    assert load_dataset(sweep_of(tmp_path, lines([row]))).digest == digest
