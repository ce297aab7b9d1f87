"""The dimensions of some well-known models, and ways to size them."""

import json
import struct
from pathlib import Path

import yaml

from orchestrator.spec.diagnostics import InputError
from tests.support.plans import plan_of
from tests.support.system import ROOT

BARE = Path(__file__).with_name("bare.yaml")
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def _shipped(name):
    return yaml.safe_load((ROOT / f"topologies/models/{name}.yaml").read_text())["model_config"]


def _dimensions(architecture, layers, hidden, heads, kv_heads, width, vocabulary, **more):
    return {
        "architectures": [f"{architecture}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
        **more,
    }


R1, V4, SMOLLM = map(_shipped, ("deepseek-r1", "deepseek-v4-pro", "smollm2-135m"))
V32 = R1 | {"architectures": ["DeepseekV32ForCausalLM"], "index_head_dim": 128, "index_n_heads": 64}
LLAMA_70B = _dimensions("Llama", 80, 8192, 64, 8, 28672, 128256)
MIXTRAL = _dimensions("Mixtral", 32, 4096, 32, 8, 14336, 32000, num_local_experts=8)
QWEN_235B = _dimensions("Qwen3Moe", 94, 4096, 64, 4, 12288, 151936, head_dim=128)
QWEN_235B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
GPT_OSS = _dimensions("GptOss", 36, 2880, 64, 8, 2880, 201088, head_dim=64, sliding_window=128)
GPT_OSS |= {"num_local_experts": 128, "quantization_config": {"quant_method": "mxfp4"}}


def having(config):
    return f"model_config={json.dumps(config)}"


def sized(config, parallel, *overrides, engine="sglang", gpu="H200", **cluster):
    """Plans one server of that model."""
    changes = (f"engine={engine}", having(config), f"server.parallel={parallel}", *overrides)
    gpu = "MI300X" if (engine, gpu) == ("atom", "H200") else gpu
    return plan_of(*changes, topology=BARE, **cluster | ({"gpu": gpu} if gpu else {}))


def fit_of(*arguments, **keywords):
    return sized(*arguments, **keywords).groups[-1].fit


def findings_of(*arguments, **keywords):
    try:
        return list(sized(*arguments, **keywords).diagnostics)
    except InputError as error:
        return list(error.diagnostics)


def write_checkpoint(folder, config, tensors=None):
    """`tensors` gives each one's bytes, which the sparse file takes no room for."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        header, end = {"__metadata__": {"format": "pt"}}, 0
        for name, size in tensors.items():
            header[name] = {"data_offsets": [end, end := end + size]}
        text = json.dumps(header).encode()
        with (folder / "model.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(8 + len(text) + end)
    return folder
