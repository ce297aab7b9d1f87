"""A wrong file is reported with its line, its key and a remedy."""

import pytest

from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.cluster import load_cluster
from orchestrator.spec.loading.overrides import parse_override
from orchestrator.spec.loading.suite import load_suite
from tests.support.plans import errors_of

HEAD = "extends: dsr1-fp4-disagg\n"


def diagnostics(load, *arguments):
    with pytest.raises(InputError) as caught:
        load(*arguments)
    return caught.value.diagnostics


@pytest.mark.parametrize(
    ("text", "line", "key", "said"),
    [
        ("decode:\n  combine_dtype: fp8_direct", 3, "decode.combine_dtype", '"fp8_direct_cast"'),
        ("decode:\n  mtp: 0\n  worker: 2", 4, "decode.worker", 'Did you mean "workers"'),
        ("decode: {mtp: 0}\nworkers: 2", 3, "workers", "indentation"),
        ("decode: {workers: -1}", 2, "decode.workers", "from 1 to"),
        ("decode: {workers: true}", 2, "decode.workers", "whole number"),
        ("decode: {parallel: EP8}", 2, "decode.parallel", "DEP8"),
        ("decode: DEP8", 2, "decode", "Give a map"),
        ("sweep:\n  concurrency: [8, 0]", 3, "sweep.concurrency", "out of range"),
        ("sweep: {range_ratio: 2}", 2, "sweep.range_ratio", "less than or equal to 1"),
        ("mode: eval", 2, "mode", "throughput, accuracy"),
        ("env: [A=1]", 2, "env", "Give a map"),
        ("env:\n  A B: 1", 3, "env.A B", "variable name"),
        ("env:\n  A: [1, 2]", 3, "env.A", "in quotes"),
        ("env:\n  A: {MORI_COMBINE_DTYPE_DECODE}", 3, "env.A", "placeholder"),
        ("env:\n  A: 1\n  A: 2", 4, "env.A", "first on line 3"),
        ("flags:\n  -tp: 8", 3, "flags.-tp", "dashes"),
        ("cases:\n  - when: {layout: DEP8}", 3, "cases.0.when.layout.0", '"DEP"'),
        ("cases:\n  - env: {A: 1}", 3, "cases.0.when", "Add"),
        ("model: !expr 1", 2, "model", "hub name"),
        ("model: !!python/object:os.system x", 2, "model", "only tags"),
        ("decode:\n\tmtp: 1", 3, "", "tab"),
        ("env: {A: 1\nflags: {}", 3, "", "from line 2"),
        ("---\nname: second", 3, "", "second YAML document"),
    ],
)
def test_topology(tmp_path, text, line, key, said):
    (path := tmp_path / "mine.yaml").write_text(HEAD + text)
    (found,) = errors_of(topology=path)
    assert (found.origin.file, found.origin.line, found.origin.key) == (str(path), line, key)
    assert said in str(found)
    assert found.remedy


def test_the_faults_of_every_layer_come_at_once(tmp_path):
    (tmp_path / "base.yaml").write_text(f"{HEAD}mode: fast")
    (path := tmp_path / "mine.yaml").write_text("extends: base.yaml\nimage: []\nnmae: x")
    found = errors_of("decode.mtp=many", topology=path)
    assert [each.origin.key for each in found] == ["mode", "image", "nmae", "decode.mtp"]


@pytest.mark.parametrize(
    "fault",
    [
        "sweep.slo=ttft<",
        "labels.model=[a]",
        "services.a.command=b c",
        "decode.workers=two",
        "decode.parallel=DEPP8",
        "sweep=[1]",
    ],
)
def test_a_bad_value_hides_no_finding_and_causes_none(fault):
    found = errors_of(fault, "flags.mem-fraction-statik=0.8")
    assert [each.code for each in found if each.origin.key.startswith("flags")] == ["unknown-flag"]
    assert {each.code for each in found} <= {"bad-value", "unknown-key", "unknown-flag"}


def test_a_misspelt_size_is_not_judged_by_its_default(tmp_path):
    text = "model: a/b\nserver: {paralel: TP8}\nsweep: {ils: 9}\nflags: {context-length: 99, x: 1}"
    (path := tmp_path / "mine.yaml").write_text(text)
    assert {each.code for each in errors_of(topology=path)} == {"unknown-key", "unknown-flag"}


def test_a_bad_value_that_sizes_nothing_leaves_every_rule_in_force():
    found = errors_of("sweep.seed=x", "prefill.flags.page-size=16", "decode.flags.page-size=64")
    assert {each.code for each in found} == {"bad-value", "kv-mismatch"}


def test_a_markdown_fence_is_named(tmp_path):
    (path := tmp_path / "mine.yaml").write_text(f"```yaml\n{HEAD}```\n")
    assert "mine.yaml:1: has a Markdown code fence" in str(errors_of(topology=path)[0])


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("", "not-a-map"),
        ("- a", "not-a-map"),
        ("name: x", "missing-key"),
        ("extends: mine.yaml", "extends-cycle"),
        ("extends: nothing.yaml", "no-such-topology"),
        ("name: \x01", "yaml-syntax"),
    ],
)
def test_whole_files(tmp_path, text, code):
    (path := tmp_path / "mine.yaml").write_text(text)
    assert diagnostics(load_suite, str(path))[0].code == code


@pytest.mark.parametrize("text", ["decode", "=1", "a..b=1", "extends=x", "env.A=[", "env.A=\udcff"])
def test_overrides(text):
    assert diagnostics(parse_override, text)[0].origin.file.startswith("--set")


@pytest.mark.parametrize(
    ("text", "key", "said"),
    [
        ("hosts: a\nslurm: {nodes: 2}", "slurm", "itself"),
        ('hosts: a\nslurm: {comment: "a\\nb"}', "slurm", "one line"),
        ("hosts: [a, a]", "hosts", "twice"),
        ("hosts: n[4-1]", "hosts", "bad range"),
        ("hosts: n[1-4", "hosts", "not a host name"),
        ("hosts: -oProxyCommand=x", "hosts", "not a host name"),
        ("hosts: me@a", "hosts", "under ssh"),
        ("hosts: n[1-999999999]", "hosts", "limit"),
        ("hosts: a\nmodel_dir: ~/models", "model_dir", "absolute"),
        ("hosts: a\nssh: {prot: 22}", "ssh.prot", '"port"'),
    ],
)
def test_cluster(tmp_path, text, key, said):
    (path := tmp_path / "cluster.yaml").write_text(text)
    (found,) = diagnostics(load_cluster, path)
    assert found.origin.key == key
    assert said in str(found)
