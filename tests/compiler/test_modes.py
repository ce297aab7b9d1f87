"""A recipe's benchmark-only settings apply only where `mode: throughput` asks for them."""

import json

import pytest

from orchestrator.api.arguments import inputs_from
from orchestrator.campaign.request import RunRequest
from orchestrator.compiler import compile_plan
from orchestrator.compiler.differences import launch_differences
from orchestrator.compiler.flatten import flatten
from orchestrator.results.store.run_folder import RunFolder
from tests.support.plans import HEADLINE, plan_of

MINE = """\
extends: recipes/dsr1-fp4-mi355x-sglang.yaml
prefill: {parallel: DEP8}
decode: {parallel: DEP8}
sweep: {isl: 8192, osl: 1024, concurrency: [128, 256, 512]}
"""
FAKE, CAP = "--ep-dispatch-algorithm fake", "SGLANG_MORI_MOE_MAX_INPUT_TOKENS"
DUMMY = "--load-format dummy"
FOR_THROUGHPUT = "cases: [{when: {mode: throughput}, flags: {load-format: dummy}}]\n"


@pytest.fixture
def write(tmp_path):
    def write(text, name="mine.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def plan_for(request):
    suite, cluster = request.load_suite()
    return compile_plan(suite.entries[0].topology, cluster)


def search(topology, **changes):
    return RunRequest(inputs_from(topology, set=changes, cluster="none"), mode_rule="real-answers")


@pytest.mark.parametrize(
    ("more", "in_force"),
    [
        ("", ()),
        ("mode: throughput", (FAKE, CAP)),
        ("flags: {ep-dispatch-algorithm: fake}", (FAKE,)),
        ("mode: serving\nflags: {load-format: dummy}", (DUMMY,)),
        ("mode: accuracy\nflags: {load-format: dummy}", ()),
        (FOR_THROUGHPUT, (DUMMY,)),
        (f"{FOR_THROUGHPUT}mode: serving", ()),
    ],
)
def test_only_what_the_user_wrote_or_asked_for_is_in_force(write, more, in_force):
    assert plan_of(topology=write(MINE + more)).benchmark_only == in_force


def test_a_case_for_throughput_in_an_extended_file_needs_the_mode(write):
    write(MINE + FOR_THROUGHPUT, "base.yaml")
    assert plan_of(topology=write("extends: base.yaml")).benchmark_only == ()
    assert DUMMY in plan_of("mode=throughput", topology=write("extends: base.yaml")).benchmark_only


@pytest.mark.parametrize("topology", [HEADLINE, "dsv41-flash-vllm-ab"])
def test_a_search_has_real_answers_unless_an_option_says_otherwise(topology):
    assert plan_for(search(topology)).benchmark_only == ()
    assert plan_for(search(topology, mode="throughput")).benchmark_only


def test_a_search_keeps_the_users_flags_and_writes_what_it_measured(write):
    suite, cluster = search(HEADLINE, **{"flags.load-format": "dummy"}).load_suite()
    measured = compile_plan(suite.only(), cluster)
    best = plan_of(topology=write(flatten(measured, suite.only(), keep_secrets=False)))
    assert (best.benchmark_only, launch_differences(measured, best)) == ((DUMMY,), [])


def test_a_request_of_an_earlier_release_is_resumed_in_throughput_mode(write, tmp_path):
    request, folder = search(write(MINE)), RunFolder(tmp_path)
    request.load_suite()
    request.save(folder)
    assert plan_for(RunRequest.load(tmp_path)).benchmark_only == ()
    stored = json.loads(folder.request.read_text())
    del stored["mode_rule"]
    folder.request.write_text(json.dumps(stored))
    assert plan_for(RunRequest.load(tmp_path)).benchmark_only == (FAKE, CAP)
