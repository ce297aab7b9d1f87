"""Recipes with variants, folders of recipes, and a site's file."""

import textwrap

import pytest
import yaml

from orchestrator.spec.loading.cluster import load_cluster
from tests.importers.readers.test_inferencex import REAL
from tests.importers.readers.test_srtctl import RECIPE, changed, imported
from tests.support.plans import flags, process, schedule_of

BASE = "base:" + textwrap.indent(RECIPE, "  ")
VARIANTS = """
override_plain:
  name: no-graphs
  backend: {sglang_config: {decode: {cuda-graph-bs: null}}}
zip_override_wide:
  resources: {decode_nodes: [2, 4], decode_workers: [1, 2]}
  backend: {sglang_config: {decode: {cuda-graph-bs: [[8, 16]]}}}
  benchmark: {concurrencies: ["16", "32x64"]}
"""
SITE = """
default_partition: gpu
network_interface: eth1
srtctl_root: /shared/srt-slurm
model_paths: {tiny: /shared/models/Tiny}
containers: {dev: /shared/dev.sqsh}
default_mounts: {/shared/cache: /cache}
"""


def plans(orch):
    steps = schedule_of(orch.folder / "out/r.yaml", gpus_per_node=4).steps
    return {step.entry.name: step.plan for step in steps}


def test_overrides_and_zips_make_a_suite_whose_variants_hold_only_what_differs(orch):
    suite, said = imported(orch, BASE + VARIANTS)
    assert (suite["variants"][0], said) == (
        {"name": "plain", "description": "no-graphs", "sweep": {"concurrency": [4, 8]}},
        [],
    )
    found = {
        name: (plan.groups[1].workers, flags(process(plan, "decode-0")).get("cuda-graph-bs"))
        for name, plan in plans(orch).items()
    }
    assert found == {"plain": (1, None), "wide_0": (1, "8 16"), "wide_1": (2, "8 16")}


def test_a_null_in_a_zip_deletes_nothing_as_in_srtctl(orch):
    zipped = (
        "zip_override_a: {name: [a], backend: {sglang_config: {decode: {cuda-graph-bs: null}}}}"
    )
    suite, (said,) = imported(orch, BASE + zipped)
    assert suite["decode"]["flags"] == {"cuda-graph-bs": [1, 2]}
    assert "a null in a zip deletes nothing" in said


def test_a_sweep_is_a_cross_product(orch):
    change = "{sweep: {n: [64, 128], c: [[1, 2]]}, benchmark: {osl: '{n}', concurrencies: '{c}'}}"
    imported(orch, changed(change))
    found = {name: (plan.sweep.osl, plan.sweep.concurrency) for name, plan in plans(orch).items()}
    assert found == {"n=64-c=1,2": (64, [1, 2]), "n=128-c=1,2": (128, [1, 2])}


def test_a_suite_whose_benchmark_was_left_out_can_still_be_planned(orch):
    imported(orch, BASE + "override_a: {benchmark: null}\noverride_b: {benchmark: null}")
    assert len(orch("plan", "out/r.yaml", "--json").json["runs"]) == 2


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (BASE + "zip_override_a: {name: [a, b], benchmark: {isl: [1, 2, 3]}}", "2 and 3 items"),
        (RECIPE + f"sweep: {dict.fromkeys('abcdefghij', list(range(99)))}", "limit of 512"),  # noqa: RUF024
        ("hosts: n1", "is not an srtctl recipe"),
    ],
    ids=["zip", "sweep", "other"],
)
def test_a_file_that_gives_no_launch_is_refused(orch, text, error):
    assert error in imported(orch, text, code=2)[1][0]


def test_a_bad_variant_does_not_stop_the_others(orch):
    text = BASE + VARIANTS + "override_bad: {resources: {decode_workers: -1}}"
    suite, (said,) = imported(orch, text, code=2)
    assert (len(suite["variants"]), "-1 is out of range" in said) == (3, True)


def test_a_folder_keeps_its_paths_and_a_bad_recipe_does_not_stop_the_others(orch):
    for number in range(3):
        orch.write(f"in/a/{number}.yaml", changed("profiling: {type: torch}"))
    orch.write("in/broken.yaml", "model: [")
    orch.write("in/.git/x.yaml", "model: [")
    for _ in range(2):  # The second time, the topologies lie among the recipes.
        result = orch("import", "srtctl", "in", "--out", "in/out", code=2)
        assert result.out.split() == [f"in/out/a/{number}.yaml" for number in range(3)]
        assert (result.err.count("profiling"), result.err.count("error:")) == (1, 1)
        assert "Also in 2 more" in result.err


def test_the_recipes_are_never_replaced(orch):
    orch.write("in/r.yaml", RECIPE)
    assert "would replace" in orch("import", "srtctl", "in", "--out", "in", "--force", code=2).err


def test_a_site_resolves_aliases_and_gives_a_cluster_file(orch):
    orch.write("srtslurm.yaml", SITE)
    recipe = changed("{model: {path: tiny, container: dev}, setup_script: deps.sh}")
    topology, said = imported(orch, recipe, "--site", "srtslurm.yaml")
    assert (topology["model"], topology["image"]) == ("/shared/models/Tiny", "/shared/dev.sqsh")
    assert (topology["setup"].endswith("bash deps.sh"), said) == (True, [])
    cluster = load_cluster(orch.folder / "out/cluster.yaml").spec
    assert (cluster.gpus_per_node, cluster.gpu_arch, cluster.interface) == (4, None, "eth1")
    assert cluster.mounts == ["/shared/srt-slurm/configs:/configs", "/shared/cache:/cache"]
    assert cluster.slurm == {"partition": "gpu", "gpus-per-node": "4", "segment": "all"}


@pytest.mark.skipif(not (REAL / "srtctl").exists(), reason="the public recipes are not here")
def test_public_recipes_import_with_no_error_and_no_waiver(orch):
    folder = REAL / "srtctl/srt-slurm/h200"
    result = orch("import", "srtctl", folder, "--out", "out")
    written = [yaml.safe_load((orch.folder / name).read_text()) for name in result.out.split()]
    assert len(written) == len(list(folder.rglob("*.yaml")))
    assert not any("waive" in topology for topology in written)


def test_a_recipe_for_other_nodes_than_the_sites_is_a_warning(orch):
    orch.write("srtslurm.yaml", SITE + "gpus_per_node: 8")
    _, said = imported(orch, changed("resources: {gpus_per_node: 4}"), "--site", "srtslurm.yaml")
    assert "the recipe is for nodes of 4 GPUs, and the site's have 8" in " ".join(said)


def test_a_misspelt_key_that_shapes_the_launch_is_refused(orch):
    orch.write("r.yaml", RECIPE.replace("sglang_config", "sglang_confg"))
    said = orch("import", "srtctl", "r.yaml", "--out", "out", code=2).err
    assert 'Did you mean "sglang_config"?' in said
    assert not (orch.folder / "out/r.yaml").exists()
