"""Real aiperf, against a simulated deployment and against servers with bad habits."""

import json

import pytest

from tests.support import odd_servers as odd
from tests.support.streams import event
from tests.support.system import ROOT

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

SHORT = ("--duration", "3", "--conc", "2", "--json")


@pytest.fixture
def replaying(orch):
    orch.write_cluster()
    orch.env["PATH"] += f":{ROOT}/.venv-vllm/aiperf/bin"
    return orch


def test_a_trace_of_sessions_is_judged_compared_and_reported(replaying):
    orch = replaying
    turns = [
        {"session_id": f"s{session}", "input_length": 40, "output_length": 12, "delay": 20 * turn}
        for session in range(3)
        for turn in range(3)
    ]
    orch.write("trace.jsonl", "\ufeff" + "".join(json.dumps(turn) + "\r\n" for turn in turns))
    orch.env["KEY"] = "a-hushed-key"
    slow = ("--set", "matrix={env.ORCH_SIM_FAULT: [null, slow]}", "--set", "flags.api-key=!env KEY")
    options = ("--trace", "trace.jsonl", *SHORT, "--hosts", orch.hosts[0], "--out", "ab")
    usual, slowed = orch("run", "dsr1-fp8-h200", "--sim", *slow, *options, timeout=400).json[
        "points"
    ]
    assert (usual["verdict"], usual["canonical"], usual["failed"]) == ("valid", False, 0)
    assert usual["achieved"]["mean_input"] > 80  # later turns carry the earlier ones
    assert [found["when"] for found in usual["canary"]] == ["before the sweep", "under load"]

    own = json.loads(
        (
            orch.folder / "ab" / usual["entry"] / "aiperf-conc2/profile_export_aiperf.json"
        ).read_text()
    )
    assert usual["completed"] == own["request_count"]["avg"]
    assert usual["p90_interactivity"] == pytest.approx(
        1000 / own["inter_token_latency"]["p90"], rel=0.01
    )
    assert usual["tput_per_gpu"] * 8 == pytest.approx(
        own["total_token_throughput"]["avg"], rel=0.05
    )
    assert not [
        p for p in orch.folder.glob("ab/**/*") if p.is_file() and b"a-hushed" in p.read_bytes()
    ]

    found = orch("compare", "ab", "--noise", "5%", "--json").json["comparisons"]
    assert [(c["metric"], c["verdict"]) for c in found[:2]] == [
        ("tput_per_gpu", "worse"),
        ("p90_interactivity", "worse"),
    ]
    assert slowed["p90_interactivity"] < 70
    assert "1000 / p90 TPOT" in (orch.folder / "ab" / "report.html").read_text()


def test_the_agentx_scenario_takes_our_options(replaying):
    for session in range(4):
        requests = [
            {
                "t": n / 20,
                "type": "s",
                "model": "m",
                "in": 32 * n,
                "out": 8,
                "hash_ids": [*range(2 * n)],
            }
            for n in range(1, 7)
        ]
        head = {"id": str(session), "models": ["m"], "block_size": 16, "hash_id_scope": "local"}
        replaying.write(f"traces/{session}.json", json.dumps(head | {"requests": requests}))
    run = ("run", "dsv41-flash-vllm-ab", "--entry", "a", "--sim", "--repeat", "1")
    (point,) = replaying(*run, "--trace", "traces", *SHORT, timeout=400).json["points"]
    assert (point["verdict"], point["failed"], point["completed"] > 4) == ("unverified", 0, True)


def test_a_worker_that_dies_stops_the_replay(replaying):
    replaying.write("trace.jsonl", '{"input_length": 40, "output_length": 500}\n')
    crash = ("--set", "env.ORCH_SIM_FAULT=crash-under-load", "--no-canary")
    run = ("run", "dsr1-fp8-h200", "--sim", "--trace", "trace.jsonl", "--conc", "16", "--json")
    (point,) = replaying(*run, *crash, code=3, timeout=400).json["points"]
    assert "was killed" in point["reasons"][0]


def test_a_mooncake_trace_of_ten_prompts_or_more(replaying):
    rows = ({"input_length": 600, "output_length": 8, "hash_ids": [0, n + 1]} for n in range(12))
    replaying.write("trace.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    run = ("run", "dsr1-fp8-h200", "--sim", "--trace", "trace.jsonl", *SHORT)
    (point,) = replaying(*run, timeout=400).json["points"]
    assert (point["verdict"], point["failed"]) == ("valid", 0)


def test_the_shipped_atom_topology_replays_the_lengths_of_its_trace(replaying):
    replaying.write("trace.jsonl", '{"input_length": 40, "output_length": 12}\n')
    run = ("run", "dsv4-pro-atom-disagg", "--sim", "--trace", "trace.jsonl", *SHORT)
    (point,) = replaying(*run, timeout=400).json["points"]
    assert (point["verdict"], point["achieved"]["mean_output"]) == ("valid", 12)


class BundledChat(odd.Bundled):
    """It sends the chunks of a chat, since aiperf reads no others."""

    def events(self, prompt, count):
        for piece in super().events(prompt, count):
            data, _, rest = piece.removeprefix(b"data: ").partition(b"\n\n")
            content = json.loads(data)
            content["choices"] = [{"delta": {"content": c["text"]}} for c in content["choices"]]
            yield event(object="chat.completion.chunk", **content) + rest


class IgnoresTheLength(BundledChat):
    def stream(self, prompt, count):
        super().stream(prompt, 100)


@pytest.fixture
def replay_on(replaying):
    def replay(habit, row, code=0):
        replaying.write("trace.jsonl", json.dumps(row) + "\n")
        with odd.serving(habit) as server:
            where = ("--url", server.url, "--model", "m", "--tokenizer", "simulated")
            sweep = ("sweep", *where, "--trace", "trace.jsonl", "--no-canary", *SHORT)
            return replaying(*sweep, code=code, timeout=400).json["points"][0]

    return replay


def test_answers_of_another_length_make_a_replay_invalid(replay_on):
    point = replay_on(IgnoresTheLength, {"input_length": 40, "output_length": 12}, code=3)
    assert "100 were counted, and 12 asked for" in point["reasons"][0]


def test_tokens_that_come_with_the_first_chunk_do_not_lower_a_replays_tpot(replay_on):
    point = replay_on(BundledChat, {"input_length": 40, "output_length": 64})
    decoding_ms = point["mean_e2el_ms"] - point["mean_ttft_ms"]
    assert point["mean_tpot_ms"] == pytest.approx(decoding_ms / (64 - 24), rel=0.1)
