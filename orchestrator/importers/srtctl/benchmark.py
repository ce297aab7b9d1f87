"""A recipe's benchmark, as a sweep or an evaluation."""

import math
import re
from collections.abc import Callable

from orchestrator.importers.srtctl.launch import Launch
from orchestrator.importers.srtctl.recipe import Benchmark
from orchestrator.importers.values import Document, present
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.schema.validation import validate
from orchestrator.spec.yaml.node import YamlNode

_OTHER_TYPES = ("router", "mooncake-router", "mmlu", "gpqa", "longbenchv2", "lm-eval", "aime")
# These say how srtctl's own client is installed, placed or watched.
_OF_THE_CLIENT = (
    "aiperf_package", "container_image", "stream_output", "colocate_with_frontend",
    "reuse_http_connections",
)  # fmt: skip


def measuring_of(launch: Launch) -> Document:
    """Returns the topology's `sweep` or `eval`."""
    assert isinstance(launch.node.value, dict)
    node = launch.node.value.get("benchmark")
    given = validate(Benchmark, node if node and node.value else YamlNode({}, launch.node.file))
    made, origin = launch.made, launch.at("benchmark", "type")
    if convert := _CONVERTERS.get(given.type):
        if extra := [key for key in given.model_extra or () if key not in _OF_THE_CLIENT]:
            why = "orch's client has no such setting."
            made.left_out(
                f"the benchmark's {', '.join(extra)}", why, launch.at("benchmark", extra[0])
            )
        if (place := given.placement.node) != "head":
            why = "The load is made where orch runs. To move it, set sweep.client_host."
            made.left_out(f"the client's place, {place}", why, launch.at("benchmark", "placement"))
        return convert(launch, given)
    if given.type == "gsm8k":
        return _gsm8k(launch, given)
    if given.type == "custom":
        why = "Set sweep, whose trace may be agentx, or run that command against `orch up`."
        made.left_out("the custom benchmark's command", why, origin)
    elif given.type in _OTHER_TYPES:
        why = "Set sweep or eval, or run its client against `orch up`."
        made.left_out(f"the {given.type} benchmark", why, origin)
    elif given.type != "manual":
        message = f'srtctl has no benchmark "{given.type}", and says so once the model has loaded'
        made.mended(message, "It is left out. Set sweep or eval.", origin)
    return present(sweep=present(concurrency=given.concurrencies))


def _random(launch: Launch, given: Benchmark) -> Document:
    made = launch.made
    if given.dataset_name != "random":
        why = "The sweep sends random prompts, of sweep.isl and sweep.osl tokens."
        made.left_out("the benchmark's dataset", why, launch.at("benchmark", "dataset_name"))
    elif missing := [key for key in ("isl", "osl", "concurrencies") if not getattr(given, key)]:
        message = f"the benchmark has no {' or '.join(missing)}"
        made.mended(message, "Set what it lacks under sweep.", launch.at("benchmark"))
    rate = given.req_rate if given.req_rate and math.isfinite(given.req_rate) else None
    method = present(
        range_ratio=given.random_range_ratio,
        prompts_per_stream=given.num_prompts_mult,
        warmups_per_stream=given.num_warmup_mult,
        request_rate=int(rate) if rate and rate.is_integer() else rate,
    )
    sweep = present(isl=given.isl or None, osl=given.osl or None, concurrency=given.concurrencies)
    sweep |= {k: v for k, v in method.items() if v != Sweep.model_fields[k].default}
    return {"sweep": sweep}


def _sa_bench(launch: Launch, given: Benchmark) -> Document:
    # orch knows the chat format of DeepSeek-V4, whose tokenizer has no template.
    if given.custom_tokenizer and not re.search("deepseek_?v4", given.custom_tokenizer.lower()):
        why = "orch runs no tokenizer's code. If it needs to, set sweep.tokenizer or endpoint."
        launch.made.left_out("custom_tokenizer", why, launch.at("benchmark", "custom_tokenizer"))
    prompts = {"prompts": "inferencex", "chat_template": given.use_chat_template}
    return {"sweep": _random(launch, given)["sweep"] | prompts}


def _trace(launch: Launch, given: Benchmark) -> Document:
    launch.made.left_out(
        "the replay's single pass over a trace in the container",
        "sweep.trace is read where orch runs, and replayed for sweep.duration. Check both.",
        launch.at("benchmark", "trace_file"),
    )
    goodput = {"ttft": given.ttft_threshold_ms, "tpot": given.itl_threshold_ms}
    sweep = present(trace=given.trace_file, concurrency=given.concurrencies, goodput=goodput)
    return {"sweep": sweep}


def _gsm8k(launch: Launch, given: Benchmark) -> Document:
    sampling = [key for key in given.model_extra or () if key not in _OF_THE_CLIENT]
    launch.made.left_out(
        "srtctl's GSM8K client" + (f", and its {', '.join(sampling)}" if sampling else ""),
        "`orch eval` runs lm-eval's gsm8k instead, whose score may differ.",
        launch.at("benchmark", "type"),
    )
    return {"eval": present(task="gsm8k", limit=given.num_examples, max_tokens=given.max_tokens)}


_CONVERTERS: dict[str, Callable[[Launch, Benchmark], Document]] = {
    "sa-bench": _sa_bench, "sglang-bench": _random, "trace-replay": _trace,
}  # fmt: skip
