import json

import pytest

from tests.support.plans import flags, plan_of
from tests.support.system import ROOT

REAL = ROOT.parent / "shared" / "data" / "third-party" / "rocm-vllm-benchmark-models.yaml"
CATALOGUE = r"""
dockers:
  - {pull_tag: "rocm/vllm:x", components: {vLLM: 0.11.2 (a build)}}
model_groups:
  - models:
      - model: "Tiny: #1"
        model_repo: acme/Tiny-FP8
        precision: float16
        config:
          serving:
            model:
              acme/Other
              acme/Tiny-FP8
            tp: 4
            inp: 128
            out: 64
            dtype: auto
            max_concurrency: 1 8
            env: {VLLM_ROCM_USE_AITER: 1, NOTE: "tRue"}
            extra_args:
              enable_expert_parallel: True
              enforce-eager: False
              compilation-config: '{\"pass_config\":{\"enable_attn_fusion\":false}}'
            arch_overrides: {gfx942: {dtype: float16}}
          accuracy:
            dtype: auto
            env: {VLLM_USE_AITER: 0, VLLM_ROCM_USE_AITER_FP4BMM: 0}
            extra_args: {block-size: 1}
            surprise: 1
"""


def test_settings_follow_the_mode_and_architecture_and_faults_are_reported(orch):
    said = orch("import", "rocm", orch.write("c.yaml", CATALOGUE), "--out", "new").err
    for fault in (
        "has no tp",
        "never reads VLLM_USE_AITER",
        "own enable-expert-parallel for accuracy",
        "labelled float16",
        "is false",
        "surprise",
    ):
        assert fault in said

    def launch(*changes, **cluster):
        plan = plan_of(*changes, topology=orch.folder / "new" / "tiny-fp8.yaml", **cluster)
        return plan, flags(plan.entry), plan.entry.env

    plan, serving, env = launch(gpu_arch="gfx942")
    assert (plan.groups[0].parallel, plan.sweep.concurrency, plan.labels.precision) == (
        "TEP4",
        [1, 8],
        "fp8",
    )
    assert json.loads(serving["compilation-config"]) == {
        "pass_config": {"enable_attn_fusion": False}
    }
    assert (serving["dtype"], "enforce-eager" in serving, env["NOTE"]) == ("float16", False, "tRue")
    assert launch(gpu_arch="gfx950")[1]["dtype"] == "auto"
    _, accurate, env = launch("mode=accuracy", gpu_arch="gfx942")
    assert (accurate["dtype"], accurate["block-size"], env["VLLM_ROCM_USE_AITER"]) == (
        "auto",
        "1",
        "0",
    )
    assert "compilation-config" not in accurate
    assert not [name for name in env if "BMM" in name]


def test_lists_of_sizes_become_a_suite_and_an_edited_file_is_kept(orch):
    source = orch.write(
        "c.yaml", CATALOGUE.replace("tp: 4", "tp: 4 8").replace("inp: 128", "inp: 16 32")
    )
    orch("import", "rocm", source, "--out", "new")
    assert len(orch("plan", "new/tiny-fp8.yaml", "--json").json["runs"]) == 4
    edited = orch.write("new/tiny-fp8.yaml", "mine")
    assert "--force" in orch("import", "rocm", source, "--out", "new", code=2).err
    assert edited.read_text() == "mine"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("tp: 4", "tp: four", "c.yaml:14"),
        ("dockers", "images", "is missing"),
        ("inp: 128", "inp: !env HOME", "tag"),
    ],
)
def test_a_file_that_is_not_the_catalogue_writes_nothing(orch, old, new, said):
    source = orch.write("c.yaml", CATALOGUE.replace(old, new))
    assert said in orch("import", "rocm", source, "--out", "new", code=2).err
    assert not (orch.folder / "new").exists()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("{dtype: float16}", "{tp: 8}", "own tp for gfx942"),
        ("{dtype: float16}", "{extra_args: {}}", "own enable-expert-parallel for gfx942"),
        ("tp: 4", "tp: 4\n            benchmark: latency", "whose benchmark is latency"),
    ],
)
def test_a_model_that_would_be_another_benchmark_is_refused_alone(orch, old, new, said):
    other = "      - {model: B, model_repo: acme/B, config: {serving: {tp: 1}}}\n"
    source = orch.write("c.yaml", CATALOGUE.replace(old, new) + other)
    assert said in orch("import", "rocm", source, "--out", "new", code=2).err
    assert [path.name for path in orch.folder.glob("new/*.yaml")] == ["b.yaml"]


def test_the_launch_has_the_words_and_variables_that_the_runner_gives(orch):
    text = CATALOGUE.replace("enforce-eager: False", "served-model-name: a b\n              seed:")
    text = text.replace("{VLLM_ROCM_USE_AITER: 1", "{VLLM_USE_AITER: 0, VLLM_ROCM_USE_AITER: 1")
    said = orch("import", "rocm", orch.write("c.yaml", text), "--out", "new").err
    assert "seed has no value" in said
    server = plan_of(topology=orch.folder / "new" / "tiny-fp8.yaml").entry
    assert {"--disable-uvicorn-access-log", "a", "b"} <= set(server.argv)
    assert server.env["VLLM_ROCM_USE_AITER"] == "1"


@pytest.mark.skipif(not REAL.exists(), reason="ROCm's catalogue is not beside the checkout")
def test_every_real_model_compiles_without_a_warning(orch):
    orch("import", "rocm", REAL, "--out", "new")
    paths = list(orch.folder.glob("new/*.yaml"))
    assert len(paths) == 26
    for path in paths:
        for arch, mode in (
            ("gfx942", "throughput"),
            ("gfx950", "throughput"),
            ("gfx942", "accuracy"),
        ):
            plan = plan_of(f"mode={mode}", topology=path, gpu_arch=arch)
            assert [found.code for found in plan.diagnostics] == ["model-unchecked"]


def test_a_size_among_the_extra_args_becomes_part_of_the_layout(orch):
    text = CATALOGUE.replace("enforce-eager: False", "data-parallel-size: 2")
    said = orch("import", "rocm", orch.write("c.yaml", text), "--out", "new").err
    assert "own data-parallel-size for accuracy" in said
    launched = flags(plan_of(topology=orch.folder / "new" / "tiny-fp8.yaml").entry)
    assert (launched["tensor-parallel-size"], launched["data-parallel-size"]) == ("4", "2")
