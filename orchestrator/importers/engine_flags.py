"""Takes out of an engine's flags what a topology says in other words, or leaves to orch."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.importers.values import Document
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.schema.parallel import MAX_WORKER_GPUS, Parallel, Sizes
from orchestrator.spec.schema.topology import MAX_MTP
from orchestrator.spec.schema.values import parse_count, version_key

RELEASE = r"\d{1,3}\.\d{1,3}\.\d{1,3}(?:rc\d{1,3})?(?:\.post\d{1,3})?"
# Each process gets its own from orch.
PLACED_FLAGS = (
    "model", "model-path", "host", "port", "nccl-port", "dist-init-addr", "nnodes", "node-rank",
    "master-addr", "master-port", "headless", "disaggregation-bootstrap-port", "device-ids",
    "data-parallel-address", "data-parallel-rpc-port", "data-parallel-size-local",
    "data-parallel-start-rank",
)  # fmt: skip
PLACED_VARIABLES = ("VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT")
# The engines' own images are tagged with their version. Others, such as Dynamo's, are not.
_ENGINE_IMAGES = {
    "sglang": "lmsysorg/sglang",
    "vllm": "vllm/vllm-openai",
    "trtllm": "tensorrt-llm/release",
}


def version_in(image: str, engine: str) -> str | None:
    tagged = re.search(rf"{_ENGINE_IMAGES.get(engine, engine)}:v?({RELEASE})(?![\w.])", image)
    return tagged[1] if tagged else None


@dataclass(frozen=True)
class EngineFlags:
    """Each method removes from `flags` what it has read."""

    flags: Document
    origin_of: Callable[[str], Origin]

    def size(self, name: str) -> int:
        size = parse_count(written := self.flags.pop(name, 1))
        if size is None or not 1 <= size <= MAX_WORKER_GPUS:
            remedy = f"Give a whole number from 1 to {MAX_WORKER_GPUS}."
            raise InputError.of("bad-value", f"{name} is {written}", remedy, self.origin_of(name))
        return size

    def sglang_parallel(self, version: str) -> tuple[Parallel, int]:
        """Also gives the copies of the model, as DP without DP attention makes several."""
        flags, copies = self.flags, 1
        gpus, dp, pp, ep = (self.size(f"{kind}-size") for kind in ("tp", "dp", "pp", "ep"))
        if dp > 1 and not flags.pop("enable-dp-attention", None):
            copies, dp = dp, 1
        if "attn-dp-size" in flags and version_key(version) >= (1,):
            dp = self.size("attn-dp-size")
        if gpus % dp:
            message = f"{gpus} GPUs do not divide into {dp} DP attention ranks"
            remedy = f"Give a divisor of {gpus}."
            raise InputError.of("uneven-parallel", message, remedy, self.origin_of("dp-size"))
        # An all-to-all backend spreads the experts over every GPU, whatever ep-size says.
        ep = ep if flags.get("moe-a2a-backend", "none") == "none" else gpus
        return Parallel.of(Sizes(gpus // dp, dp, pp, ep)), copies

    def sglang_mtp(self) -> int:
        flags, drafted = self.flags, "speculative-num-draft-tokens"
        steps = parse_count(flags.get("speculative-num-steps")) or 0
        if not (0 < steps <= MAX_MTP and "speculative-algorithm" in flags):
            return 0
        del flags["speculative-num-steps"]
        if parse_count(flags.setdefault(drafted, None)) == steps + 1:
            del flags[drafted]
        return steps

    def vllm_parallel(self) -> Parallel:
        tp, dp, pp = (self.size(f"{x}-parallel-size") for x in ("tensor", "data", "pipeline"))
        has_experts = bool(self.flags.pop("enable-expert-parallel", None))
        parallel = Parallel.of(Sizes(tp, dp, pp, tp * dp if has_experts else 1))
        is_lone = has_experts and tp * dp == 1
        return Parallel("TEP", parallel.gpus, parallel.mixed) if is_lone else parallel

    def vllm_mtp(self) -> int:
        given = self.flags.get(name := "speculative-config")
        tokens = given.get("num_speculative_tokens") if isinstance(given, dict) else None
        if not (isinstance(given, dict) and isinstance(tokens, int) and 0 < tokens <= MAX_MTP):
            return 0
        # A map adds to the one that follows from `mtp`, and text replaces it.
        implied = {"method": "mtp", "num_speculative_tokens": tokens}
        rest = {key: value for key, value in given.items() if (key, value) not in implied.items()}
        self.flags[name] = rest if "method" in given else json.dumps(given)
        if not self.flags[name]:
            del self.flags[name]
        return tokens
