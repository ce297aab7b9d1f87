"""Which value wins, and how it is spelt."""

import json

import pytest

from tests.support.plans import HEADLINE, errors_of, flags, plan_of, process


def decode(*overrides, **arguments):
    return process(plan_of(*overrides, **arguments), "decode-0")


@pytest.fixture
def extending(tmp_path):
    def write(text):
        (path := tmp_path / "mine.yaml").write_text(f"extends: {HEADLINE}\n{text}")
        return path

    return write


def test_later_wins_recipe_topology_cluster_set(extending):
    name = "MORI_IO_QP_MAX_SEND_WR"
    mine = extending(f"decode: {{env: {{{name}: 1}}}}")
    assert decode().env[name] == "16384"
    assert decode(topology=mine).env[name] == "1"
    assert decode(topology=mine, env={name: 2}).env[name] == "2"
    assert decode(f"env.{name}=3", topology=mine, env={name: 2}).env[name] == "3"


def test_a_later_files_general_setting_beats_the_recipes_specific_one(extending):
    plan = plan_of(topology=extending("flags: {mem-fraction-static: 0.70}"))
    assert [flags(found)["mem-fraction-static"] for found in plan.ranks] == ["0.70", "0.70"]


def test_in_one_file_a_case_beats_the_group_which_beats_the_top(extending):
    mine = extending(
        "cases: [{when: {role: decode, gpu_arch: gfx942}, env: {A: case}}]\n"
        "decode: {env: {A: group}}\nenv: {A: top}"
    )
    assert [found.env["A"] for found in plan_of(topology=mine).ranks] == ["top", "group"]
    assert decode(topology=mine, gpu_arch="gfx942").env["A"] == "case"


def test_a_limit_and_its_flag_override_each_other_in_order():
    flag, limit = "decode.flags.max-running-requests=64", "decode.limits.max_running_requests=256"
    assert flags(decode(flag, limit))["max-running-requests"] == "256"
    assert flags(decode(limit, flag))["max-running-requests"] == "64"


def test_flag_values():
    given = flags(
        decode(
            "flags.enable-metrics=true",
            "flags.trust-remote-code=false",
            "flags.log-level=null",
            "flags.lora-paths=[a, 010]",
            "flags.json-model-override-args={a: 1, b: {c: true, d: '2', e: off}}",
            "flags.json-model-override-args.b.f=1e-3",
            "flags.chat-template='true'",
        )
    )
    assert given["enable-metrics"] == ""
    assert given.keys().isdisjoint({"trust-remote-code", "log-level"})
    assert (given["lora-paths"], given["chat-template"]) == ("a 010", "true")
    assert json.loads(given["json-model-override-args"]) == {
        "a": 1,
        "b": {"c": True, "d": "2", "e": "off", "f": 0.001},
    }


def test_a_value_that_looks_like_a_flag_stays_a_value():
    assert "--chat-template=--port" in decode("flags.chat-template=--port").argv
    assert flags(decode("flags.random-seed=-1"))["random-seed"] == "-1"


@pytest.mark.parametrize("text", ["off", "no", "8:00:00", "010", "1e-3", "1.10", "0x1F", "False"])
def test_unquoted_env_text_stays_as_written(text):
    assert decode(f"env.A={text}").env["A"] == text


def test_null_removes_a_variable_and_a_typed_key():
    env = decode("env.SGLANG_USE_AITER=null", "decode.combine_dtype=null").env
    assert env.keys().isdisjoint({"SGLANG_USE_AITER", "SGLANG_MORI_COMBINE_DTYPE"})


def test_the_router_takes_its_own_settings_and_the_clusters_env():
    plan = plan_of("router.flags.policy=round_robin", "env.WORKERS=1", env={"SITE": 1})
    assert flags(plan.router)["policy"] == "round_robin"
    assert plan.router.env.keys() & {"WORKERS", "SITE"} == {"SITE"}


@pytest.mark.parametrize(
    ("override", "code", "remedy"),
    [
        ("decode.flags.port=9000", "managed-flag", "ports.worker"),
        ("flags.tp_size=4", "managed-flag", "parallel"),
        ("router.flags.port=1", "managed-flag", "ports.router"),
        ("decode.limits.dispatch_token=1", "unknown-limit", '"dispatch_tokens"'),
        ("flags={page-size: 1, page_size: 2}", "duplicate-key", "Keep one"),
    ],
)
def test_settings_that_are_refused(override, code, remedy):
    (error,) = errors_of(override)
    assert error.code == code
    assert remedy in error.remedy


@pytest.mark.parametrize(
    ("cluster", "path"),
    [
        ({}, "amd/DeepSeek-R1-0528-MXFP4-v2"),
        ({"model_dir": "/data"}, "/models/DeepSeek-R1-0528-MXFP4-v2"),
        ({"model_dir": "/data/", "container": "none"}, "/data/DeepSeek-R1-0528-MXFP4-v2"),
    ],
)
def test_the_model_path_is_the_one_that_the_engine_sees(cluster, path):
    assert flags(decode(**cluster))["model-path"] == path
