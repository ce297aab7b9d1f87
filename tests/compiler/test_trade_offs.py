"""Which warnings are a shipped topology's own, and which the user's changes caused."""

import shutil

import pytest

from orchestrator.compiler.trade_offs import known_trade_offs
from orchestrator.spec.assets import TOPOLOGIES
from orchestrator.spec.loading.overrides import parse_override
from orchestrator.spec.loading.suite import load_suite
from tests.support.plans import HEADLINE, plan_of


def caused_by_user(*overrides, topology=HEADLINE, **cluster):
    known = known_trade_offs(load_suite(topology, list(map(parse_override, overrides))).only())
    diagnostics = plan_of(*overrides, topology=topology, **cluster).diagnostics
    assert diagnostics
    return {diagnostic.code for diagnostic in diagnostics if diagnostic not in known}


@pytest.mark.parametrize(
    ("overrides", "codes"),
    [
        ([], set()),
        (["sweep.concurrency=8"], set()),
        (["decode.mtp=1"], {"speculation-mismatch"}),
        (["decode.limits.dispatch_tokens=64"], {"small-decode-dispatch"}),
        (["decode.limits.context_length=9300"], {"context-mismatch", "memory-fraction-cut"}),
    ],
)
def test_a_warning_is_known_only_if_the_unchanged_topology_has_it(overrides, codes):
    assert caused_by_user(*overrides) == codes


def test_a_warning_at_a_line_of_the_recipe_is_the_users_if_their_layout_caused_it():
    assert "small-decode-dispatch" in caused_by_user(
        "decode.parallel=DEP8", topology=f"{HEADLINE}-tp8"
    )


def test_a_longer_prompt_makes_a_finding_about_memory_the_users():
    assert caused_by_user(topology="dsr1-fp8-h200") == set()
    assert caused_by_user("sweep.isl=16000", topology="dsr1-fp8-h200")


def test_a_file_that_extends_a_shipped_one_keeps_its_trade_offs_and_a_copy_has_none(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text(f"extends: {HEADLINE}\n")
    assert caused_by_user(topology="mine.yaml") == set()
    shutil.copy(TOPOLOGIES / f"{HEADLINE}.yaml", tmp_path)
    assert "small-decode-dispatch" in caused_by_user(topology=f"{HEADLINE}.yaml")
