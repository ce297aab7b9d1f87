import json
from types import SimpleNamespace

import pytest

from orchestrator.deploy.doctor.checks import Needs, judge_survey
from orchestrator.deploy.doctor.hardware import GPU_TOOLS, Gpu, Holder, read_gpus
from orchestrator.deploy.doctor.survey import survey, usable_gpus
from orchestrator.spec.schema.cluster import Cluster
from tests.support.node import amd_smi
from tests.support.surveys import survey_of


def amd(**options):
    printed = amd_smi(**options)
    return {"asic": printed["asic"], "memory": printed["mem-usage"], "holders": printed["process"]}


def rocm(arch="gfx942", pids=None):
    card = {"GFX Version": arch, "PCI Bus": "0000:0C:00.0"}
    card |= {"VRAM Total Memory (B)": str(192 << 30), "VRAM Total Used Memory (B)": str(9 << 30)}
    return {
        "memory": "WARNING: a GPU is in a low-power state\n\n" + json.dumps({"card0": card}),
        "holders": json.dumps({"system": pids}) if pids else "WARNING: No JSON data to report",
    }


def surveyed(tools, status=0, order=(), inside=(), on_node=()):
    """The survey of a node whose tools print this."""

    def call(method, commands=None, **_):
        if method == "run_all":
            printed = tools[commands["memory"][0]]
            return {name: (status, printed.get(name, "")) for name in commands}
        known = vars(survey_of())
        found = {
            key: known[key]
            for key in ("address", "address_problem", "python", "limits", "rdma", "free_bytes")
        }
        step = {"inside": inside, "on_node": on_node}
        return found | {"programs": tools, "gpu_order": order, "step_gpus": step}

    return survey(SimpleNamespace(call=call, network_name="a"), Cluster(), hardware=True)


def verdict(found, gpus=(0,), **keys):
    checks = judge_survey(found, Needs(gpus, [], 0, True), Cluster(**keys))
    return next(check[1:3] for check in checks if check.check == "gpus")


def test_each_tools_output():
    (gpu,) = read_gpus("amd-smi", amd(count=1, wrap=list))
    assert gpu == Gpu("gfx950", 294896, 283)
    (gpu,) = read_gpus("rocm-smi", rocm(pids={"PID77": "a, b, 1, 1024, 0, 0"}))
    assert gpu == Gpu(
        "gfx942", 192 << 10, 9 << 10, "0000:0c:00.0", (Holder("a, b (pid 77)", 1024),)
    )
    memory = "9.0, 81559, 4, 00000000:1B:00.0\n10.0, 183359, 9, 00000000:2B:00.0"
    assert read_gpus("nvidia-smi", {"memory": memory, "holders": "00000000:2B:00.0, 9, 7, py"}) == [
        Gpu("sm90", 81559, 4, "0000:1b:00.0"),
        Gpu("sm100", 183359, 9, "0000:2b:00.0", (Holder("py (pid 7)", 9),)),
    ]


@pytest.mark.parametrize("tool", GPU_TOOLS)
def test_output_that_is_not_understood_is_quoted_and_never_read_as_no_problem(tool):
    status, detail = verdict(surveyed({tool: {"memory": "what, ever"}}))
    assert (status, detail) == ("not run", f"{tool} lists no GPU that orch can read: 'what, ever'")


def test_memory_that_a_tool_cannot_give_spoils_no_other_check():
    gb10 = surveyed({"nvidia-smi": {"memory": "12.1, [N/A], [N/A], 0000000F:01:00.0"}})
    assert verdict(gb10) == ("warning", "the free memory of GPU 0 is unknown")
    assert verdict(gb10, gpus=(0, 1)) == ("failed", "it shows 1 GPUs, not 2")
    printed = amd(count=2, used=[1])
    rows = json.loads(printed["memory"])
    rows["gpu_data"][0]["mem_usage"]["used_vram"] = "N/A"
    found = surveyed({"amd-smi": printed | {"memory": json.dumps(rows)}})
    assert "of GPU 1 is in use" in verdict(found, gpus=(0, 1))[1]


@pytest.mark.parametrize(
    ("status", "line"),
    [
        (15, "Unable to determine the device handle for GPU 0000:0B:00.0: Unknown Error"),
        (0, "Unable to determine the device handle for GPU1: 0000:0B:00.0: Unknown Error"),
        (0, "9.0, [GPU requires reset], [GPU requires reset], 00000000:0B:00.0"),
    ],
)
def test_a_gpu_that_fell_off_the_bus_fails(status, line):
    found = surveyed({"nvidia-smi": {"memory": f"9.0, 81559, 4\n{line}"}}, status)
    assert verdict(found) == ("failed", f"nvidia-smi failed: {line}")


def test_only_those_that_hold_memory_of_a_busy_gpu_are_named_and_the_largest_first():
    pids = {f"PID{n}": "exporter, 0, 0, 0, 0" for n in range(9)}
    pids |= {"PID20": "small, 1, 5, 0, 0", "PID21": "large, 1, 9000, 0, UNKNOWN"}
    assert verdict(surveyed({"rocm-smi": rocm(pids=pids)}))[1].endswith(
        "by large (pid 21), small (pid 20)"
    )
    memory = "9.0, 81559, 9000, 00000000:1B:00.0\n9.0, 81559, 9000, 00000000:2B:00.0"
    holders = "00000000:1B:00.0, 9000, 1, elsewhere\n00000000:2B:00.0, [N/A], 2, here"
    found = surveyed({"nvidia-smi": {"memory": memory, "holders": holders}})
    assert verdict(found, gpus=(1,))[1].endswith("by here (pid 2)")


@pytest.mark.parametrize(
    ("printed", "arch"),
    [("gfx9010", "gfx90a"), ("gfx9008", "gfx908"), ("gfx11000", "gfx1100"), ("gfx1010", "gfx1010")],
)
def test_an_architecture_that_is_printed_in_decimal_is_respelt(printed, arch):
    assert surveyed({"rocm-smi": rocm(printed)}).arch == arch


def test_the_amd_smi_of_rocm_6_0_is_read_and_rocm_smi_is_tried_for_what_it_lacks():
    info = {"name": "python3", "pid": 7, "memory_usage": {"vram_mem": 9 << 30}}
    old = {
        "asic": json.dumps([{"gpu": 0, "asic": {"market_name": "MI300X"}}]),
        "memory": json.dumps([{"gpu": 0, "mem_usage": {"total_vram": 196592, "used_vram": 9216}}]),
        "holders": json.dumps([{"gpu": 0, "process_info": info}]),
    }
    assert verdict(surveyed({"amd-smi": old}))[1] == "9 GiB of GPU 0 is in use by python3 (pid 7)"
    assert surveyed({"amd-smi": old, "rocm-smi": rocm()}).arch == "gfx942"
    assert surveyed({"amd-smi": {"memory": "[]"}, "rocm-smi": rocm()}).arch == "gfx942"


def test_gpus_are_counted_as_the_engine_counts_them():
    a, b, c, d = (Gpu("gfx950", 1, 0, bus) for bus in "abcd")
    assert usable_gpus([a, b, c, d], "cdab", []) == ([c, d, a, b], [0, 1, 2, 3])
    assert usable_gpus([a, b, c, d], "cdab", [2, 3]) == ([a, b], [2, 3])
    # A cgroup hides GPUs from the kernel's list on AMD, and from the tool on NVIDIA.
    assert usable_gpus([a, b, c, d], ["", "", "b", "a"], [0, 1]) == ([b, a], [2, 3])
    assert usable_gpus([c, d], "abcd", [0, 1]) == ([c, d], [2, 3])
    assert usable_gpus([a, b], "ax", []) == ([a, b], [])


def test_the_kernels_numbers_for_a_jobs_gpus_beat_slurms():
    job = {"inside": [0], "on_node": [5]}
    assert surveyed({"rocm-smi": rocm()}, order=["", "0000:0c:00.0"], **job).gpus_outside == [1]
    assert surveyed({"rocm-smi": rocm()}, **job).gpus_outside == [5]
