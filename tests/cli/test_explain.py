import json

import jsonschema
import pytest
import yaml

from orchestrator.spec.assets import TOPOLOGIES
from tests.support.plans import HEADLINE, TRTLLM

RECIPE = "recipes/dsr1-fp4-mi355x-sglang.yaml"


def explained(orch, *arguments):
    return orch("explain", HEADLINE, *arguments, "--json").json["settings"]


def test_a_limit_shows_its_formula_with_numbers_and_the_line_that_has_it(orch):
    (found,) = explained(orch, "decode.dispatch_tokens", "--set", "decode.mtp=3")
    assert (found["value"], found["worked"]) == (256, "512 // 8 * (3 + 1)")
    assert found["formula"] in (TOPOLOGIES / RECIPE).read_text().splitlines()[found["line"] - 1]


def test_a_variable_shows_what_it_overrode(orch):
    orch.write("cluster.yaml", "hosts: a,b\nenv:\n  MORI_IO_QP_MAX_SEND_WR: 4096")
    out = orch("explain", HEADLINE, "decode.MORI_IO_QP_MAX_SEND_WR").out
    assert "decode: MORI_IO_QP_MAX_SEND_WR = 4096\n  from      cluster.yaml:3" in out
    assert f"overrode  16384, from {RECIPE}:" in out


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("--chunked-prefill-size", [["65536"]]),
        ("tensor_parallel_size", [["8"], ["8"]]),
        ("combine_dtype", ["fp8_direct_cast", "fp8"]),
        ("decode.parallel", ["DEP8"]),
        ("router.flags.port", [["30000"]]),
    ],
)
def test_names(orch, name, values):
    assert [found["value"] for found in explained(orch, name)] == values


def test_a_plan_that_breaks_a_rule_can_be_explained_and_so_can_the_rule(orch):
    broken = ("--set", "decode.flags.page-size=2")
    assert explained(orch, "page-size", *broken)[0]["file"] == "--set"
    assert "sglang#27194" in orch("explain", HEADLINE, "small-decode-dispatch").out
    assert '"dispatch_tokens"' in orch("explain", HEADLINE, "dispatch_token", code=2).err


def test_diff_lists_what_differs_by_role(orch):
    found = orch("diff", HEADLINE, f"{HEADLINE}-mtp", "--json").json["differences"]
    assert {difference["role"] for difference in found} == {"decode", "sweep"}
    name = "SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
    assert {"role": "decode", "name": name, "a": "64", "b": "128"} in found
    assert orch("diff", HEADLINE, HEADLINE).out == "They are the same.\n"


def test_strict_fails_on_warnings_until_they_are_waived(orch):
    found = orch("plan", HEADLINE, "--strict", "--json", code=2).json["diagnostics"]
    codes = [each["code"] for each in found if each["level"] == "warning"]
    orch("up", HEADLINE, "--sim", "--strict", code=2)
    orch("plan", HEADLINE, "--strict", "--set", f"waive={json.dumps(codes)}")


def test_the_schemas_accept_the_shipped_files_and_refuse_a_misspelt_key(orch):
    class Loader(yaml.SafeLoader):
        pass

    Loader.add_constructor("!expr", Loader.construct_scalar)
    schemas = {kind: orch("schema", kind).json for kind in ("topology", "cluster")}
    for path in TOPOLOGIES.rglob("*.yaml"):
        schema = schemas["cluster" if path.parent.name == "clusters" else "topology"]
        jsonschema.Draft202012Validator(schema).validate(yaml.load(path.read_text(), Loader))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"decode": {"paralel": "DEP8"}}, schemas["topology"])
    assert (
        "fp8_e4m3"
        in schemas["topology"]["$defs"]["flags"]["properties"]["kv-cache-dtype"]["examples"]
    )


def test_a_flag_that_orch_completes_is_also_shown_as_it_runs(orch):
    found = orch("explain", "kimi-k2.5-vllm-disagg", "decode.kv-transfer-config", "--json").json
    as_given, as_run = found["settings"]
    assert (as_given["role"], as_run["role"]) == ("decode", "decode-0")
    assert "kv_consumer" in as_run["value"][0]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("decode.setup", "setup=pip install a"),
        ("decode.hosts", "decode.hosts=n[1-2]"),
        ("decode.tokens_per_block", "config.kv_cache_config.tokens_per_block=64"),
        ("services.mooncake.threads", "services.mooncake.flags.threads=4"),
    ],
)
def test_what_is_set_is_never_said_not_to_be(orch, name, change):
    (found,) = orch("explain", TRTLLM, name, "--set", change, "--json").json["settings"]
    assert found["file"] == "--set"
