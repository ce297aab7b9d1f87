"""This module knows what ATOM's older builds do differently.

ATOM is shipped as nightly images. A version such as 0.1.4.260610 is the build of 2026-06-10, which
came after release 0.1.4.
"""

import re
from collections.abc import Sequence

from orchestrator.spec.schema.values import version_key

FIXED_DP_PORT = 29500
# These are the first days on which every build has a flag that orch passes.
FLAG_SINCE = {"served-model-name": "20260728", "timeout-keep-alive": "20260817"}


def build_day(image: str | None) -> str | None:
    """Returns the day in the tag of one of ATOM's own images, such as 20260610."""
    found = re.search(r"rocm/atom(?:-dev)?:[\w.-]*?(20\d{6})", image or "")
    return found[1] if found else None


def predates(image: str | None, flag: str) -> bool:
    return (build_day(image) or FLAG_SINCE[flag]) < FLAG_SINCE[flag]


def reads_max_completion_tokens(version: str, image: str | None) -> bool:
    """Whether the build has commit 3db4bd9e2 of 2026-06-29. The image's day decides, if any."""
    if day := build_day(image):
        return day >= "20260629"
    return version_key(version) >= (0, 1, 5, 260629)


def can_move_dp_port(version: str) -> bool:
    """Older builds declare ATOM_DP_MASTER_PORT too, but never read it."""
    return version_key(version) >= (0, 1, 6)


def mooncake_devices(version: str, gpus: Sequence[int], devices: Sequence[str]) -> list[str]:
    """Returns the RDMA devices to name, or none if ATOM will find each GPU's own.

    It pairs GPU N with rdmaN or else ionic_N. Until July 2026 it knew only rdmaN, and counted from
    the first GPU that it saw. A list goes to every GPU alike, so ATOM's own pairing is better.
    """
    for family in ("rdma", "ionic_"):
        if set(paired := [f"{family}{gpu}" for gpu in gpus]) <= set(devices):
            is_found = version_key(version) >= (0, 1, 5, 260709) or paired[0] == "rdma0"
            return [] if is_found else paired
    return list(devices)
