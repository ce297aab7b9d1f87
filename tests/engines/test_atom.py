import json

from tests.support.plans import errors_of, flags, plan_of, process


def test_it_has_its_own_port_flag_spellings_and_list_of_graph_sizes():
    found = flags(plan_of("flags.no-enable-chunked-prefill=true", topology="dsv4-pro-atom").entry)
    assert (found["server-port"], found["kv_cache_dtype"]) == ("8000", "fp8")
    assert found["port"] != "8000"
    assert "no-enable_chunked_prefill" in found
    assert json.loads(found["cudagraph-capture-sizes"])[-1] == 512
    counted = plan_of("limits.max_graph_batch=3", topology="dsv4-pro-atom").entry
    assert flags(counted)["cudagraph-capture-sizes"] == "[1,2,3]"
    assert "--server-port" in errors_of("flags.port=9000", topology="dsv4-pro-atom")[0].remedy


def test_its_transfer_config_is_flat_and_its_router_is_atomesh():
    plan = plan_of("decode.parallel=DEP8", topology="dsv4-pro-atom-disagg", hosts="a,b")
    decode = flags(process(plan, "decode-0"))
    config = json.loads(decode["kv-transfer-config"])
    assert [config[k] for k in ("kv_role", "kv_connector", "proxy_ip")] == [
        "kv_consumer",
        "mooncake",
        "b",
    ]
    assert {"enable-dp-attention", "enable-expert-parallel"} < decode.keys()
    router = flags(plan.router)
    assert plan.router.argv[:2] == ("atomesh", "launch")
    assert [router[k] for k in ("backend", "prefill", "decode")] == [
        "atom",
        "http://a:8000",
        "http://b:8000",
    ]
