"""These rules apply only to ATOM. A source that is a path lies in ATOM's repository."""

import re
from collections.abc import Iterator
from pathlib import Path

from orchestrator.adapters.catalog import catalog_versions
from orchestrator.adapters.engines.atom import settings as releases
from orchestrator.adapters.engines.settings import GroupSettings, each_complete_group, json_flag
from orchestrator.adapters.engines.vllm.connectors import KV_TRANSFER_CONFIG
from orchestrator.spec.diagnostics import suggest
from orchestrator.spec.plan import Key
from orchestrator.spec.plan.rules import Finding, rule

_CONNECTORS = ("mooncake", "moriio", "multi")
_V4_PRO = re.compile("deepseek[-_ ]?v4[-_ ]?pro", re.IGNORECASE)
_V4_PRO_NEEDS = {"AITER_BF16_FP8_MOE_BOUND": "0", "ATOM_MOE_GU_ITLV": "1"}


@rule("v4-pro-moe-path", "error", "recipes/DeepSeek-V4.md, ROCm/ATOM#1302", each_complete_group)
def v4_pro_moe_path(worker: GroupSettings) -> Iterator[Finding]:
    """On gfx950, DeepSeek-V4-Pro's FP4 experts need one MoE path, and ATOM does not check for it.

    Until the nodes have been asked, an architecture that is not given is taken to be gfx950.
    """
    group, arch = worker.group, worker.draft.cluster.spec.gpu_arch
    model, label = worker.draft.plan.model.name, worker.draft.plan.labels.model
    is_labelled_so = label == "dsv4" and model.startswith("/") and "flash" not in model.lower()
    if not (_V4_PRO.search(model) or is_labelled_so) or arch not in (None, "gfx950"):
        return
    for name, needed in _V4_PRO_NEEDS.items():
        if (found := group.text(key := Key("env", name))) != needed:
            message = (
                f"DeepSeek-V4-Pro on gfx950 needs {name}={needed}, and it is {found or 'not set'}"
            )
            yield Finding(message, f"Add it: --set env.{name}={needed}", worker.origin(key))


@rule("spans-nodes", "error", "atom/model_engine/arg_utils.py", each_complete_group)
def spans_nodes(worker: GroupSettings) -> Iterator[Finding]:
    """ATOM's server has no flags for joining another node."""
    if (group := worker.group).nodes > 1:
        message = f"{group.parallel} spans {group.nodes} nodes, and an ATOM worker has one"
        yield Finding(message, "Use more workers of one node each.", worker.origin())


@rule("fixed-port", "error", "atom/config.py", each_complete_group)
def fixed_port(worker: GroupSettings) -> Iterator[Finding]:
    """In older builds every worker's DP ranks meet on one port, so a host can have only one."""
    version, port = worker.draft.plan.engine_version, releases.FIXED_DP_PORT
    moved = [rank for rank in worker.ranks if rank.ports.get("dp", port) != port]
    if moved and not releases.can_move_dp_port(version):
        yield Finding(
            f"ATOM {version} runs DP attention on port {port}, "
            f"which {moved[0].name} cannot have to itself on {moved[0].host}",
            "Turn packing off, or use an image of 2026-08-15 or later with engine_version 0.1.6.",
            worker.draft.topology.node.origin("packing"),
        )


@rule("image-too-old", "warning", "ROCm/ATOM commit 5e491a90b", each_complete_group)
def image_too_old(worker: GroupSettings) -> Iterator[Finding]:
    """ATOM's tags have a day in place of a version, and older builds refuse a newer one's flags."""
    plan, image = worker.draft.plan, worker.ranks[0].image
    for flag in releases.FLAG_SINCE if plan.container != "none" else ():
        if worker.has(key := Key("flag", flag)) and releases.predates(image, flag):
            known = ", ".join(catalog_versions(Path(__file__).with_name("catalogs"), "atom"))
            remedy = f"Set engine_version to the build nearest the image's: {known}."
            origin = worker.draft.topology.node.origin("image")
            yield Finding(f"{image} was built before ATOM had {key}", remedy, origin)


@rule("unknown-connector", "error", "atom/kv_transfer/disaggregation", each_complete_group)
def unknown_connector(worker: GroupSettings) -> Iterator[Finding]:
    """ATOM's transfer config looks like vLLM's, but is flat and has its own names."""
    config, origin = json_flag(worker.group, KV_TRANSFER_CONFIG), worker.origin(KV_TRANSFER_CONFIG)
    name = str(config.get("kv_connector", _CONNECTORS[0]))
    if worker.role != "server" and name not in _CONNECTORS:
        remedy = suggest(name.removesuffix("Connector"), _CONNECTORS)
        yield Finding(f'ATOM has no KV connector "{name}" for prefill and decode', remedy, origin)
    if worker.role != "server" and "kv_connector_extra_config" in config:
        message = "kv_connector_extra_config is vLLM's way to give a connector's settings"
        yield Finding(message, "Move its keys up a level.", origin)


@rule("wrong-vendor", "error", "README.md", each_complete_group)
def wrong_vendor(worker: GroupSettings) -> Iterator[Finding]:
    """ATOM is built on AITER, which runs only on AMD GPUs."""
    if (cluster := worker.draft.cluster.spec).is_nvidia:
        origin = worker.draft.topology.node.origin("engine")
        yield Finding(
            f"ATOM needs an AMD GPU, not {cluster.gpu_arch}", "Use another engine.", origin
        )


@rule("uneven-parallel", "error", "model_engine/arg_utils.py", each_complete_group)
def uneven_parallel(worker: GroupSettings) -> Iterator[Finding]:
    """ATOM has one size for a worker, and switches for DP attention and expert parallelism."""
    if (group := worker.group).mixed:
        origin = worker.draft.topology.node.origin(group.role, "parallel")
        yield Finding(
            f"orch cannot run ATOM as {group.parallel}", "Use TP, TEP, DEP or DTP.", origin
        )
