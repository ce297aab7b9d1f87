"""Common GPUs, whose name gives their architecture and their memory."""

import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from orchestrator.spec.diagnostics import suggest
from orchestrator.spec.schema.validation import BadValueError, describe
from orchestrator.spec.schema.values import Text, matching


class Product(NamedTuple):
    arch: str
    memory_gib: float | None  # as the vendor's tool prints it, or None if it is sold in two sizes


GPU_PRODUCTS = {
    "MI100": Product("gfx908", 32),
    "MI210": Product("gfx90a", 64),
    "MI250": Product("gfx90a", 64),  # Each of its two dies counts as a GPU.
    "MI250X": Product("gfx90a", 64),
    "MI300": Product("gfx942", None),
    "MI300A": Product("gfx942", None),  # It shares its memory with the CPU.
    "MI300X": Product("gfx942", 192),
    "MI308X": Product("gfx942", 192),
    "MI325": Product("gfx942", 256),
    "MI325X": Product("gfx942", 256),
    "MI350": Product("gfx950", 288),
    "MI350X": Product("gfx950", 288),
    "MI355": Product("gfx950", 288),
    "MI355X": Product("gfx950", 288),
    "V100": Product("sm70", None),
    "T4": Product("sm75", 15),
    "A30": Product("sm80", 24),
    "A100": Product("sm80", None),
    "A100-40GB": Product("sm80", 40),
    "A100-80GB": Product("sm80", 80),
    "A800": Product("sm80", None),
    "A800-80GB": Product("sm80", 80),
    "A10": Product("sm86", 22.5),
    "A40": Product("sm86", 45),
    "L4": Product("sm89", 22.5),
    "L20": Product("sm89", 45),
    "L40": Product("sm89", 45),
    "L40S": Product("sm89", 45),
    "H20": Product("sm90", 95.6),
    "H20-3e": Product("sm90", 140.4),
    "H100": Product("sm90", 79.6),
    "H100-NVL": Product("sm90", 93.6),
    "H200": Product("sm90", 140.4),
    "H800": Product("sm90", 79.6),
    "GH200": Product("sm90", None),
    "B200": Product("sm100", 179.1),
    "GB200": Product("sm100", 185),
    "B300": Product("sm103", 268.6),
    "GB300": Product("sm103", 277.5),
    "RTX-PRO-6000": Product("sm120", 95.6),
    "GB10": Product("sm121", None),
}


def find_gpu_product(text: str) -> str | None:
    """Finds the product in a name such as "NVIDIA A100-SXM4-80GB" or "mi355x"."""
    words = _words(text)
    return max((name for name in GPU_PRODUCTS if _words(name) <= words), key=len, default=None)


def gpu_arch_of(text: str) -> str:
    """Respells MI355X, sm_90 or sm90a as the vendors' tools print it. Other text is kept."""
    if found := re.fullmatch(r"sm_?(\d{2,3})[af]?", text.lower()):
        return f"sm{found[1]}"
    return GPU_PRODUCTS[name].arch if (name := find_gpu_product(text)) else text.lower()


def largest_memory_gib(arch: str | None) -> float | None:
    """Gives the GiB of the largest known GPU that has this architecture, or of any at all."""
    sizes = (each.memory_gib for each in GPU_PRODUCTS.values() if arch in (None, each.arch))
    return max(filter(None, sizes), default=None)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", re.sub(r"(?<=\d) ?gb?\b", "gb", text.lower())))


def _known(text: str) -> str:
    if name := find_gpu_product(text):
        return name
    remedy = f"{suggest(text, GPU_PRODUCTS)} For any other, give gpu_arch and gpu_memory_gib."
    raise BadValueError(f"{describe(text)} is not a GPU that orch knows", remedy.strip())


GpuName = Annotated[Text, AfterValidator(_known)]
GpuArch = Annotated[
    str,
    matching(r"[\w .-]{1,60}", "a GPU architecture", "Write it like gfx950."),
    AfterValidator(gpu_arch_of),
]
