"""No wrong figure is valid, whatever a server's habits, and a sound server raises no alarm."""

import csv
import json
import signal
import threading
import time

import psutil
import pytest

from orchestrator.results.verdict import PAUSED_MS
from tests.support import odd_servers as odd
from tests.support.odd_servers import serving
from tests.support.streams import token
from tests.support.system import PATIENCE_SECONDS, eventually

CANARY = "sweep.canary.questions=[{ask: Where, answer: Paris}]"
SIZES = {"conc": 4, "num_prompts": 8, "warmups": 0, "isl": 64, "osl": 8}


def command(server, *more, **sizes):
    options = [f"--{key.replace('_', '-')}={value}" for key, value in (SIZES | sizes).items()]
    where = ("--url", server.url, "--model", "m", "--tokenizer", "simulated")
    return ("sweep", *where, "--set", CANARY, *options, *more)


@pytest.fixture
def point_of(orch):
    def measure(habit, *more, code=0, **sizes):
        with serving(habit) as server:
            return orch(*command(server, "--json", *more, **sizes), code=code).json["points"][0]

    return measure


@pytest.mark.parametrize("habit", [odd.Sound, odd.SeveralToAChunk])
def test_a_sound_server_is_valid_with_nothing_to_note(point_of, habit):
    point = point_of(habit, osl=24)
    assert (point["verdict"], point["notes"], point["resent"]) == ("valid", [], 0)
    assert point["median_tpot_ms"] > 5


def test_one_token_has_no_tpot_and_is_valid(point_of):
    point = point_of(odd.Sound, "--goodput", "tpot:50", osl=1)
    assert (point["verdict"], point["median_tpot_ms"], point["request_goodput:"]) == (
        "valid",
        None,
        None,
    )


def test_a_second_sweep_sends_new_prompts_of_the_same_lengths(orch):
    with serving(odd.WarmCache) as server:
        first, second = (orch(*command(server, "--json")).json["points"][0] for _ in range(2))
    assert len(set(server.prompts)) == 16
    assert first["input_lens"] == second["input_lens"]
    assert (second["verdict"], second["mean_cached_input"]) == ("valid", 0)
    assert "could not be flushed" in second["notes"][0]


def test_reused_prompts_on_a_cache_that_stays_warm_are_not_valid(orch):
    with serving(odd.WarmCache) as server:
        for _ in range(2):
            (point,) = orch(*command(server, "--json", "--reuse-prompts")).json["points"]
    assert len(set(server.prompts)) == 8
    assert point["verdict"] == "unverified"
    assert "took 100% of the input from its prefix cache" in point["reasons"][0]


@pytest.mark.parametrize(
    ("habit", "options", "said"),
    [
        (odd.OtherTokenizer, ["--range-ratio=1"], "counted 320 input tokens for the 64 sent"),
        (odd.OtherTokenizer, ["--range-ratio=1", "--endpoint=chat"], "no chat template explains"),
        (odd.Truncating, ["--range-ratio=1"], "counted 48 input tokens for the 64 sent"),
    ],
)
def test_input_that_was_not_computed_as_sent_is_invalid(point_of, habit, options, said):
    point = point_of(habit, *options, code=3)
    assert said in point["reasons"][0]


def test_a_servers_own_template_is_only_noted(point_of):
    point = point_of(odd.Templated, "--endpoint=chat")
    assert point["verdict"] == "valid"
    assert "counts +300 tokens in every prompt" in point["notes"][0]


def test_a_stream_that_is_held_only_at_its_start_keeps_its_figures(point_of):
    point = point_of(odd.HeldOnce, "--range-ratio=1", osl=100)
    assert (point["verdict"], point["unmeasured"]) == ("valid", [])
    assert any("held back at their start" in note for note in point["notes"])


def test_tokens_that_come_with_the_first_chunk_do_not_lower_tpot(point_of):
    point = point_of(odd.Bundled, "--range-ratio=1", osl=64, num_prompts=4)
    decoding_ms = point["mean_e2el_ms"] - point["mean_ttft_ms"]
    assert point["mean_tpot_ms"] == pytest.approx(decoding_ms / (64 - 24))
    assert (point["verdict"], point["bundled"]) == ("valid", 4)
    assert "began with several tokens at once" in point["notes"][0]


@pytest.fixture
def observed_point_of(orch):
    def measure(habit, *more, code=0, **pages):
        """`pages` maps each role that is named to the worker whose metrics it gets."""
        with serving(habit) as server:
            pages = pages or {"prefill": "prefill", "decode": "decode"}
            metrics = [f"--metrics={r}={server.url}/{page}/metrics" for r, page in pages.items()]
            words = command(server, "--json", *metrics, *more, warmups=4, osl=4)
            return orch(*words, code=code).json["points"][0]

    return measure


@pytest.mark.parametrize("habit", [odd.TwoWorkers, odd.TransferAsCache])
def test_a_prefill_worker_that_computed_every_prompt_makes_a_valid_point(observed_point_of, habit):
    point = observed_point_of(habit)
    assert point["verdict"] == "valid"
    assert not point["mean_cached_input"]


def test_hits_on_new_prompts_may_be_a_transfer_if_no_metrics_say_otherwise(point_of):
    point = point_of(odd.TransferAsCache, "--shared-prefix=16")
    assert (point["verdict"], point["mean_cached_input"]) == ("valid", None)
    assert point["cache_hit_achieved"] is None
    assert "may be a KV transfer" in point["notes"][0]


def test_hits_on_rows_that_the_server_may_have_seen_are_in_doubt(orch, point_of):
    class Unflushable(odd.TransferAsCache):
        can_flush = False

    rows = (json.dumps({"prompt": f"{number} {'word ' * 64}"}) for number in range(8))
    point = point_of(Unflushable, "--dataset", orch.write("rows.jsonl", "\n".join(rows)))
    assert (point["verdict"], point["reason_codes"]) == ("unverified", ["cache-or-transfer"])


@pytest.mark.parametrize("pages", [{}, {"server": "prefill"}])
def test_hits_that_the_metrics_confirm_are_invalid(observed_point_of, pages):
    point = observed_point_of(odd.AlwaysCached, code=3, **pages)
    assert (
        "from its prefix cache, which is more than the workload's prompts share"
        in point["reasons"][0]
    )


@pytest.mark.parametrize(
    ("habit", "said"),
    [
        (odd.IdlePrefill, "prefill served nothing"),
        (odd.FailedTransfer, "decode-0 computed the prompts itself"),
    ],
)
def test_a_decode_worker_that_computed_the_prompts_is_invalid(observed_point_of, habit, said):
    point = observed_point_of(habit, code=3)
    assert said in point["reasons"][0]
    assert (point["bottleneck"]["cause"], point["bottleneck"]["advice"]) == ("invalid-point", "")


def test_one_idle_prefill_worker_is_no_fault_if_decode_got_its_prompts(observed_point_of):
    point = observed_point_of(odd.TwoWorkers, prefill="spare", decode="decode")
    assert point["verdict"] == "valid"


@pytest.mark.parametrize("habit", [odd.Buffered, odd.AllAtOnce])
def test_a_buffered_stream_has_no_latency_to_show_meet_plot_or_export(orch, habit):
    limits = ("--find", "ttft:60000", "--goodput", "tpot:60000")
    with serving(habit) as server:
        said = orch(*command(server, *limits, "--out", "run", conc=1, num_prompts=3), code=3).out
    (point,) = (json.loads(path.read_text()) for path in orch.folder.glob("run/points/*"))
    assert point["verdict"] == "unverified"
    assert (point["median_tpot_ms"], point["request_goodput:"]) == (None, None)
    assert "- - - no unverified" in " ".join(said.split())
    assert "could not be measured" in point["reasons"][0]
    assert "No concurrency down to 1" in said

    orch("report", "run")
    page = (orch.folder / "run/report.html").read_text()
    assert '<td data-label="Median TTFT, ms">-</td>' in page
    assert 'class="mark"' not in page
    orch("export", "run")
    (row,) = csv.DictReader((orch.folder / "run/export/points.csv").read_text().splitlines())
    assert (row["median_ttft_ms"], row["median_tpot_ms"]) == ("", "")
    assert float(row["median_e2el_ms"]) == point["median_e2el_ms"]


def test_a_dropped_request_is_a_failure_and_is_not_sent_again(orch):
    with serving(odd.Dropping) as server:
        (point,) = orch(*command(server, "--json"), code=3).json["points"]
    assert (point["failures"], point["resent"], len(server.prompts)) == ({"dropped": 2}, 0, 8)


@pytest.mark.parametrize(
    ("habit", "sizes", "cause"),
    [
        (odd.Endless, {}, "endless"),
        (odd.IgnoresMaxTokens, {"warmups": 400}, "endless"),
        (odd.Endless, {"osl": 100_000, "stall_timeout": 3}, "no text"),
    ],
)
def test_a_server_that_never_ends_a_stream_stops_the_sweep(orch, habit, sizes, cause):
    with serving(habit) as server:
        words = command(server, "--json", conc="4,8", num_prompts=400, **sizes)
        (point,) = orch(*words, code=3).json["points"]
    assert f"x {cause}" in point["reasons"][0]
    assert len(server.prompts) <= 12


def test_streams_that_a_proxy_holds_back_are_noted(point_of):
    point = point_of(odd.Capped, conc=16, num_prompts=16)
    assert (point["verdict"], point["peak_concurrency"]) == ("valid", 16)
    assert point["peak_streaming"] <= 6  # an end may be seen just after the next beginning
    assert "were streaming at once" in point["notes"][0]


def test_a_rate_that_was_not_sustained_misses_every_limit(orch):
    limits = ("--find", "ttft:60000", "--goodput", "tpot:60000", "--out", "run")
    with serving(odd.Sound) as server:
        said = orch(*command(server, *limits, request_rate=500, num_prompts=24), code=3).out
    (point,) = (json.loads(path.read_text()) for path in orch.folder.glob("run/points/*"))
    assert (point["verdict"], point["sustained"], point["request_goodput:"]) == (
        "unverified",
        False,
        0,
    )
    assert point["achieved_rate"] < 25 < 300 < point["offered_rate"]
    assert point["p90_wait_ms"] > 500
    assert "500 requests/s asked for" in said


def stopped(process):
    return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED


def test_the_load_goes_on_while_the_controller_is_suspended(orch):
    suspended = threading.Event()

    class Chatty(odd.Sound):
        """It makes far more timings than the pipe to the controller holds."""

        def decode(self, count):
            yield token()
            suspended.wait(PATIENCE_SECONDS)
            time.sleep(self.tpot)
            yield token() * (count - 1)

    with serving(Chatty) as server:
        sizes = {"conc": 1, "num_prompts": 40, "osl": 5000, "range_ratio": 1}
        sweep = orch.start(*command(server, "--json", **sizes))
        eventually(lambda: server.prompts)
        sweep.send_signal(signal.SIGSTOP)
        eventually(lambda: stopped(sweep))
        suspended.set()
        eventually(lambda: len(server.prompts) == 40)
        sweep.send_signal(signal.SIGCONT)
        assert orch.finish(sweep).json["points"][0]["completed"] == 40


def test_a_load_process_that_stood_still_makes_the_point_invalid(orch):
    del orch.env["PYTHONPATH"]  # It reads the real clocks.

    class Freezing(odd.Sound):
        def prefill(self, prompt):
            (load,) = psutil.Process(sweep.pid).children()
            load.suspend()
            eventually(lambda: stopped(load))
            time.sleep(1.1 * PAUSED_MS / 1000)
            load.resume()
            return super().prefill(prompt)

    with serving(Freezing) as server:
        sweep = orch.start(*command(server, "--json", conc=1, num_prompts=2))
        (point,) = orch.finish(sweep, code=3).json["points"]
    assert (point["completed"], point["reason_codes"]) == (2, ["client-paused"])
    client = point["client"]
    assert client["busiest_core"] > 0
    assert 0 < client["mean_lag_ms"] < client["max_lag_ms"]


def test_a_count_of_tokens_that_no_server_could_reach_is_a_failure(point_of):
    class Boastful(odd.Sound):
        def prefill(self, prompt):
            return {"prompt_tokens": 10**30}

    assert point_of(Boastful, code=3)["failed"] == 8


def test_a_second_sweep_into_one_folder_is_refused_and_so_is_another_server(orch):
    has_begun, may_end = threading.Event(), threading.Event()

    class Held(odd.Sound):
        def prefill(self, prompt):
            has_begun.set()
            may_end.wait()
            return super().prefill(prompt)

    with serving(Held) as server, serving(odd.Sound) as other:
        first = orch.start(*command(server, "--out", "run"))
        assert has_begun.wait(PATIENCE_SECONDS)
        for more in ([], ["--resume"]):
            assert "orch sweep" in orch(*command(other, "--out", "run", *more), code=2).err
        may_end.set()
        orch.finish(first)
        said = orch(*command(other, "--out", "run", "--resume", conc="4,2"), code=2).err
    assert (f"url was {server.url}" in said, other.prompts) == (True, [])
