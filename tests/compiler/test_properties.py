"""What holds for any layout."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.plans import flags, plan_of

LAYOUTS = st.builds(
    "{}{}".format, st.sampled_from(["TP", "TEP", "DEP", "DTP"]), st.sampled_from([2, 4, 8, 16, 32])
)
GROUPS = st.builds("{{workers: {}, parallel: {}}}".format, st.integers(1, 9), LAYOUTS)


def engine_ports(process):
    """Worked out from the command alone, as SGLang and its router do."""
    given = flags(process)
    port = int(given["port"])
    if process.role == "router":
        return [port, int(given["prometheus-port"])]
    ports, has_dp = [port], given.keys() & {"enable-dp-attention", "attn-dp-size"}
    if given.get("node-rank", "0") != "0":
        return ports
    ports += [int(given["disaggregation-bootstrap-port"])] if process.role == "prefill" else []
    if "dist-init-addr" in given:
        base = int(given["dist-init-addr"].rpartition(":")[2])
        return ports + ([*range(base, base + 7), base + 13] if has_dp else [base])
    return ports + ([*range(port + 233, port + 240), port + 13] if has_dp else [])


@settings(max_examples=150)
@given(
    prefill=GROUPS,
    decode=GROUPS,
    mtp=st.integers(0, 4),
    concurrency=st.integers(1, 8192),
    packing=st.booleans(),
    per_node=st.sampled_from([4, 8, 16]),
    first_port=st.sampled_from([8000, 8760, 8985, 19990, 28987, 29765]),
    version=st.sampled_from(["0.5.12", "1.0.1"]),
)
def test_nothing_is_used_twice_and_the_limits_cover_the_concurrency(
    prefill, decode, mtp, concurrency, packing, per_node, first_port, version
):
    plan = plan_of(
        *(f"prefill={prefill}", f"decode={decode}", f"decode.mtp={mtp}", f"packing={packing}"),
        *(f"sweep.concurrency={concurrency}", f"engine_version={version}"),
        gpus_per_node=per_node,
        ports={"worker": first_port},
    )
    used = Counter((p.host, "port", port) for p in plan.processes for port in engine_ports(p))
    for process in plan.ranks:
        given = flags(process)
        gpus, first = int(given["tp-size"]), int(given.get("base-gpu-id", 0))
        own = range(first, first + gpus // int(given.get("nnodes", 1)))
        assert tuple(own) == process.gpus
        assert own[-1] < per_node
        used.update((process.host, "gpu", gpu) for gpu in own)
        if given.get("moe-a2a-backend") == "mori":
            per_rank = int(given["max-running-requests"]) // gpus
            dispatch = int(process.env["SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK"])
            assert per_rank * gpus >= concurrency
            if process.role == "decode":
                assert dispatch >= per_rank * (mtp + 1)
            else:
                assert dispatch >= int(given["chunked-prefill-size"]) // gpus
    assert max(used.values()) == 1
    assert packing or len(plan.hosts) == len(plan.ranks)
