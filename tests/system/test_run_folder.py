"""A run's folder stands alone."""

import csv
import json
import signal

import pytest

from tests.support.cli import SHORT
from tests.support.lm_eval import with_lm_eval
from tests.support.plans import HEADLINE
from tests.support.reports import opening_of
from tests.support.system import eventually

SECRET = 'hf_"é"_hush-hush'


@pytest.fixture
def local(orch):
    orch.write_cluster()
    return with_lm_eval(orch)


def test_it_can_be_compiled_again_compared_and_exported_and_holds_no_secret(local):
    local.env |= {"HF_TOKEN": SECRET}
    changes = ("env.HF_TOKEN=!env HF_TOKEN", "decode.mtp=1", "name='=1+1'", "flags.log-level=null")
    options = [*(word for change in changes for word in ("--set", change)), "--conc", "8"]
    local("run", HEADLINE, "--sim", *options, *SHORT, "--out", "run")
    folder = local.folder / "run"
    assert not any(
        b"hush-hush" in path.read_bytes() for path in folder.rglob("*") if path.is_file()
    )
    run = json.loads((folder / "run.json").read_text())
    assert run["versions"].keys() == {"orch", "python", "sglang"}
    assert [facts["cores"] > 0 for facts in run["nodes"].values()] == [True, True]
    (records,) = folder.glob("requests/*.json")
    assert len(json.loads(records.read_text())["requests"]) == 80

    again = local("plan", "run", "--cluster", "run/cluster.yaml", "--json").json["processes"]
    for process, ran in zip(again, run["plan"]["processes"], strict=True):
        assert (process["env"], sorted(process["argv"])) == (ran["env"], sorted(ran["argv"]))
    assert again[0]["env"]["HF_TOKEN"] == "<secret>"
    assert local("diff", "run", "run/topology.yaml").out == "They are the same.\n"
    assert "--speculative-num-steps" in local("diff", "run", HEADLINE).out

    table, raw, aggregated = local("export", "run", "--json").json["files"]
    with open(table, encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["name"], row["simulated"], row["decode"]) == ("'=1+1", "True", "1 x DEP8")
    raw, aggregated = (json.loads((local.folder / path).read_text()) for path in (raw, aggregated))
    assert aggregated["tput_per_gpu"] == raw["total_token_throughput"] / 16
    assert aggregated["output_tput_per_gpu"] == raw["output_throughput"] / 8
    labels = ("hw", "spec_decoding", "decode_dp_attention", "framework")
    assert [aggregated[key] for key in labels] == ["simulated", "mtp", "true", "sglang-disagg"]


def test_resume_measures_only_what_is_missing_and_resize_relaunches(local):
    local("up", HEADLINE, "--sim", "--conc", "32")
    slow_second = ("--conc", "32,1", "--isl", "8", "--osl", "300", "--num-prompts", "32")
    sweep = local.start("sweep", *slow_second, "--warmups", "0", "--out", "run")
    (finished,) = eventually(lambda: list(local.folder.glob("run/points/*.json")))
    sweep.send_signal(signal.SIGINT)
    assert "--resume" in local.finish(sweep, code=130).err
    kept = finished.read_bytes()

    assert (
        "sweep.osl was 300" in local("sweep", "--resume", "--out", "run", "--osl", "9", code=2).err
    )
    points = local("sweep", "--resume", "--out", "run", "--conc", "32,16", "--json").json["points"]
    assert [(p["max_concurrency"], p["osl"]) for p in points] == [(16, 300), (32, 300)]
    assert finished.read_bytes() == kept

    assert "--resize" in local("sweep", "--conc", "64", code=2).err
    local("sweep", "--conc", "64", *SHORT, "--num-prompts", "64", "--resize", "--out", "wider")
    assert "--max-running-requests" in local("diff", "run", "wider").out


def test_eval_refuses_benchmark_only_settings(local):
    local("up", HEADLINE, "--sim")
    assert "--set mode=accuracy" in local("eval", code=2).err


def test_run_with_eval_launches_for_accuracy_first_and_records_what_differed(local):
    result = local("run", HEADLINE, "--sim", "--eval", "--conc", "8", *SHORT, "--json").json
    accuracy = result["eval"]
    assert [accuracy[key] for key in ("score", "threshold", "passed", "concurrency")] == [
        1,
        0.91,
        True,
        8,
    ]
    differed = {difference["name"] for difference in accuracy["differences"]}
    assert differed == {"mode", "--ep-dispatch-algorithm", "SGLANG_MORI_MOE_MAX_INPUT_TOKENS"}
    assert [point["verdict"] for point in result["points"]] == ["unverified"]
    assert local.processes() == []


def test_a_failed_gate_exits_3_and_spares_the_second_launch(local):
    result = local(
        "run", HEADLINE, "--sim", "--eval", "--set", "env.ORCH_SIM_FAULT=garbage", code=3
    )
    assert "is below the threshold of 0.91" in result.out
    assert result.err.count("Starting") == 1


def test_a_crash_while_loading_gets_a_report_and_counts_as_a_past_run(local):
    crash = ("--set", "decode.env.ORCH_SIM_FAULT=crash-on-load", "--conc", "4,8")
    failed = local("run", HEADLINE, "--sim", *SHORT, *crash, "--out", "run", code=1)
    assert "run/report.html" in failed.err
    opening = opening_of(local.folder / "run" / "report.html")
    for expected in (
        "This run failed while its servers were starting.",
        "decode-0 on",
        "Likely cause: the weights leave no GPU memory for the KV cache.",
        "Concurrency 4 and 8 never ran.",
    ):
        assert expected in opening
    (listed,) = local("runs", "--json").json["runs"]
    assert (listed["verdict"], listed["tput_per_gpu"]) == ("failed", None)
