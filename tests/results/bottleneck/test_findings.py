"""Energy, and what is pointed out beside the bottleneck."""

import csv
import json

import pytest

from tests.support.observed import gpu, observed, worker
from tests.support.runs import write_run

TOKENS = {
    "total_input_tokens": 8000,
    "total_output_tokens": 2000,
    "gpus": {"prefill": 1, "decode": 2},
}
DECODE = [gpu("decode", n, power_w=400) for n in (0, 1)]


@pytest.fixture
def findings(tmp_path):
    return lambda *units: {
        x.code: x.text for x in observed(tmp_path, *units).findings if x.code != "no-energy"
    }


def test_energy_is_integrated_by_trapezoids_that_are_cut_at_both_ends(tmp_path):
    rising = gpu("prefill", 0, [98.5 + 2.5 * n for n in range(6)], power_w=lambda t: 20 * (t - 95))
    document = observed(tmp_path, rising, *DECODE, **TOKENS).as_json()
    assert {k: v for k, v in document.items() if "power" in k or "joule" in k or "energy" in k} == {
        "power_valid": 1,
        "total_gpu_energy_j": 10_000,
        "avg_total_gpu_power_w": 1000,
        "avg_power_w": 333.333,
        "joules_per_successful_query": 100,
        "joules_per_input_token": 1.25,
        "joules_per_output_token": 5,
        "joules_per_total_token": 1,
        "prefill_gpu_energy_j": 2000,
        "prefill_avg_power_w": 200,
        "prefill_joules_per_input_token": 0.25,
        "decode_gpu_energy_j": 8000,
        "decode_avg_power_w": 400,
        "decode_joules_per_output_token": 4,
    }


@pytest.mark.parametrize(
    ("prefill", "said"),
    [
        (gpu("prefill", 0, [99, 102, 105.5, 108, 111], power_w=1), "a gap of 3.5 s"),
        (gpu("prefill", 0, range(101, 112), power_w=1), "do not cover the whole point"),
        (gpu("prefill", 0, clock_mhz=1), "2 of the 3 GPUs"),
        (gpu("prefill", 0, power_w=70, memory_gib=0.3), "holds no model"),
    ],
)
def test_energy_that_was_not_measured_whole_is_left_out(tmp_path, prefill, said):
    point = observed(tmp_path, prefill, *DECODE, **TOKENS)
    assert (point.power_valid, "avg_power_w" in point.as_json()) == (0, False)
    assert said in point.findings[-1].text


def test_a_rank_or_a_worker_that_carries_far_more_than_its_share_is_named(findings):
    def ranks(*loads):
        return (worker("decode-0", rank=n, running=load) for n, load in enumerate(loads))

    assert "decode-0 rank 2 has 2.5 times its share" in findings(*ranks(5, 5, 25, 5))["imbalance"]
    assert findings(*ranks(9, 10, 13, 8)) == findings(*ranks(2, 0, 0, 0)) == {}
    served = (worker(f"prefill-{n}", {"request": 1}, requests=r) for n, r in enumerate((90, 10)))
    assert "prefill-0 has 1.8 times" in findings(*served)["imbalance"]


def test_a_power_cap_is_throttling_only_for_a_gpu_that_lags_its_peers(findings):
    def capped(*clocks):
        return (gpu("decode", n, power_capped=1, clock_mhz=mhz) for n, mhz in enumerate(clocks))

    assert findings(*capped(1700, 1650, 1720)) == {}
    assert findings(*capped(1700, 1200, 1720)) == {
        "throttled": "the power cap throttled GPU 1 on decode-host, down to 1200 MHz"
    }
    assert "heat" in findings(gpu("decode", 0, throttled=0.5))["throttled"]


def test_only_what_rose_during_the_point_counts(findings):
    def nic(counts):
        return [
            {"time": t, "host": "a", "device": "rdma0", "retransmissions": counts(t)}
            for t in range(99, 113)
        ]

    assert findings(nic(lambda _: 5000), gpu("decode", 0, ecc_errors=3)) == {}
    risen = findings(
        nic(lambda t: 5000 + 7 * t), gpu("decode", 0, ecc_errors=lambda t: int(t > 105))
    )
    assert ("rdma0 on a (70)" in risen["retransmissions"], "ecc-errors" in risen) == (True, True)


def test_a_counter_that_an_engine_adds_only_with_its_first_count_is_counted_whole(findings):
    rows = [
        row | ({"retractions": 4} if row["time"] > 105 else {})
        for row in worker("decode-0", running=1)
    ]
    assert "4 times" in findings(rows)["retractions"]


@pytest.mark.parametrize("figures", [{"accept_length": 2.4}, {"drafts": 100, "accepted": 140}])
def test_the_acceptance_length_is_a_gauge_or_follows_from_counters(findings, figures):
    assert "2.40 tokens per step" in findings(worker("decode-0", **figures))["acceptance"]


def test_compare_says_what_moved_and_export_has_the_energy(orch, tmp_path):
    prefill, power = (
        worker("prefill-0", {"request": 0.1}),
        [gpu("prefill", 0, power_w=200), *DECODE],
    )
    a = observed(
        tmp_path,
        prefill,
        worker("decode-0", {"request": 1.9}, running=19, waiting=0),
        *power,
        ttft=0.1,
        **TOKENS,
    )
    full = worker("decode-0", {"request": 1.9}, running=10, waiting=9, kv_usage=1, retractions=3)
    b = observed(tmp_path, prefill, full, *power, **TOKENS)
    for name, point, changes in (("a", a, []), ("b", b, ["observe=false"])):
        write_run(orch.folder / name, [point.as_json()], *changes)
    outcome = orch("compare", "a", "b", "--json").json
    assert {move["what"]: (move["a"], move["b"]) for move in outcome["moved"]} == {
        "bottleneck": ("none", "decode (kv-full)"),
        "TTFT: wait for decode, ms": ("0.0", "900.0"),
        "decode: requests running": ("19.0", "10.0"),
        "decode: requests waiting": ("0.0", "9.0"),
        "retractions": ("no", "yes"),
    }
    assert [(d["name"], d["a"], d["b"]) for d in outcome["differences"]] == [
        ("observe", "true", "false")
    ]
    assert "joules_per_total_token" in {c["metric"] for c in outcome["comparisons"]}
    assert orch("compare", "a", "a", "--json").json["moved"] == []

    orch("export", "b")
    aggregate = json.loads(next(orch.folder.glob("b/export/agg_*")).read_text())
    assert (aggregate["power_valid"], aggregate["joules_per_output_token"]) == (1, 5)
    (row,) = csv.DictReader(
        (orch.folder / "b/export/points.csv").read_text("utf-8-sig").splitlines()
    )
    assert (row["bottleneck"], row["avg_power_w"], row["ttft_decode_queue_ms"]) == (
        "decode",
        "333.333",
        "900.0",
    )
