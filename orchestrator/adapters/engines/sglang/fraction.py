"""The `mem-fraction-static` that SGLang chooses when it is given none."""

from orchestrator.adapters.engines.sglang import names
from orchestrator.adapters.engines.sglang.settings import SglangSettings
from orchestrator.adapters.engines.sizer import MIB, Sizer

_WITHOUT_A_GPU = 0.88
# Below so many GiB, it takes this prefill chunk, and this graph batch for small and for large TP.
_BY_MEMORY = (
    (20, 2048, 8, 8),
    (35, 2048, 24, 80),
    (60, 4096, 32, 160),
    (160, 8192, 256, 512),
    (float("inf"), 16384, 512, 512),
)
_LARGE_TP = 4
_BY_ROLE = (0, 5, 16)  # From this release, prefill and decode each reserve only what they need.
_LARGE_GPU_MIB, _LEAST_RESERVE_MIB = 60 * 1024, 10 * 1024


def default_fraction(sizer: Sizer, settings: SglangSettings) -> float:
    if not sizer.gpu_bytes:
        return _WITHOUT_A_GPU
    total = sizer.gpu_bytes / MIB
    reserve = _reserve_mib(sizer, settings, total)
    reserve = max(reserve, _LEAST_RESERVE_MIB) if total > _LARGE_GPU_MIB else reserve
    if sizer.since(*_BY_ROLE):
        reserve += 2048 * (settings.text(names.A2A_BACKEND) == "deepep" and settings.generates)
    elif sizer.speculation not in ("", "ngram"):
        reserve += 6144 if sizer.speculation == "standalone" else 4096
    return round(1 - reserve / total, 3) * _for_images(sizer)


def _reserve_mib(sizer: Sizer, settings: SglangSettings, total: float) -> float:
    """It sets this aside for activations and graphs."""
    _, chunk, *batches = next(row for row in _BY_MEMORY if total < row[0] * 1024)
    step = sizer.count(names.CHUNKED_PREFILL_SIZE.name) or chunk
    running = sizer.count(names.MAX_RUNNING_REQUESTS.name)
    batch = (
        max(settings.graph_sizes, default=0)
        or sizer.count("cuda-graph-max-bs")
        or sizer.count("cuda-graph-max-bs-decode")
        or (sizer.since(*_BY_ROLE) and running // settings.dp)
        or batches[sizer.shape.stage_gpus >= _LARGE_TP]
    )
    if sizer.since(*_BY_ROLE) and settings.role == "decode":
        step = (running or batch) * settings.draft_tokens
    if sizer.since(*_BY_ROLE) and not (settings.generates and settings.has_graphs):
        batch = 0
    reserve = 512 + 1.5 * max(step, 2048) + 128 * sizer.group.gpus + 2 * batch
    if settings.dp > 1:
        return reserve + batch * settings.dp * (4.5 if batch > 300 else 3)
    graphs_prefill = sizer.since(0, 5, 12) and settings.role == "server" and not sizer.gpu.is_amd
    return reserve + graphs_prefill * (1536 if sizer.model.is_latent else 512)


def _for_images(sizer: Sizer) -> float:
    """It leaves more room beside a vision tower, by how that compares with ViT-L."""
    if not (tower := sizer.model.vision) or sizer.flag("language-only"):
        return 1
    complexity = tower.layers * tower.hidden**2 / (24 * 1024**2)
    return 0.95 * min(max(1 - 0.1 * (complexity - 1), 0.8), 1.05)
