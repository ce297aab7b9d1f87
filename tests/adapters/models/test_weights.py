import pytest

from orchestrator.adapters.models.architecture import BadConfigError, UnknownModelError
from orchestrator.adapters.models.quantization import BF16
from orchestrator.adapters.models.weights import Sharding, load_weights
from orchestrator.spec.loading.checkpoint import Checkpoint
from tests.support.models import BLOCK_FP8, GPT_OSS, LLAMA_70B, MIXTRAL, QWEN_235B, R1, SMOLLM

PLAIN = {"quantization_config": None}


def loaded(config, sizes=None, method=None):
    return load_weights(Checkpoint(config, "config.json", sizes or {}), {}, BF16, method)


def size_of(config, sharding=None, layers=None, **keywords):
    weights = loaded(config, **keywords)
    return weights.bytes_on_a_gpu(layers or range(weights.model.layers), sharding or Sharding())


@pytest.mark.parametrize(
    ("config", "published"),
    [
        (SMOLLM, 134.5e6),
        (MIXTRAL, 46.70e9),
        (LLAMA_70B, 70.55e9),
        (GPT_OSS | PLAIN, 116.83e9),
        (QWEN_235B, 235.09e9),
        (R1, 671.03e9),
    ],
)
def test_it_has_as_many_parameters_as_its_makers_count(config, published):
    assert size_of(config) / BF16.bytes == pytest.approx(published, rel=0.001)


def test_the_stages_of_a_pipeline_add_up_to_the_model():
    stages = (range(20), range(20, 41), range(41, 61))
    assert sum(size_of(R1, layers=stage) for stage in stages) == size_of(R1)


def test_experts_take_the_same_room_whether_they_are_sliced_or_dealt_out():
    assert size_of(R1, Sharding(experts=8)) == size_of(R1, Sharding(ep=8))


def test_with_more_ranks_than_kv_heads_each_keeps_a_whole_head():
    queries = 94 * 2 * 64 * 128 * 4096 * BF16.bytes
    at_4, at_8 = (size_of(QWEN_235B, Sharding(attention=tp)) for tp in (4, 8))
    assert at_4 - at_8 == queries / 8


def groups(**weights):
    config = {"0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": config}


@pytest.mark.parametrize(
    ("stated", "name", "size"),
    [
        (BLOCK_FP8["quantization_config"], "FP8", 1),
        ({"quant_algo": "NVFP4"}, "NVFP4", 0.5625),
        ({"quantization": {"quant_algo": "FP8"}}, "FP8", 1),
        ({"quant_method": "mxfp4"}, "MXFP4", 0.53125),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "INT4", 0.5 + 2.5 / 128),
        (groups(num_bits=4, type="float", group_size=16), "NVFP4", 0.5625),
        (groups(num_bits="4", type="float", group_size="16"), "NVFP4", 0.5625),
        (groups(num_bits=4, type="int", group_size=32), "INT4", 0.5625),
        (
            {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}},
            "MXFP4",
            0.53125,
        ),
    ],
)
def test_each_quantizer_states_its_format_in_its_own_way(stated, name, size):
    assert loaded(R1 | {"quantization_config": stated}).format[:2] == (name, size)


@pytest.mark.parametrize(
    "left_out", ["self_attn", "*self_attn*", "model.layers.*.self_attn", "re:.*self_attn.*"]
)
def test_what_a_quantizer_left_out_keeps_16_bits(left_out):
    def size(*names):
        stated = {"quant_algo": "FP8", "exclude_modules": names}
        return size_of(LLAMA_70B | {"quantization_config": stated})

    assert size(left_out) - size() == 80 * 2 * (64 + 8) * 128 * 8192


def test_a_flag_quantizes_only_a_checkpoint_that_is_not_quantized_yet():
    assert loaded(LLAMA_70B, method="fp8").format.name == "FP8"
    assert loaded(GPT_OSS, method="fp8").format.name == "MXFP4"


def test_the_shards_true_size_corrects_a_config_that_hides_its_format():
    experts = 94 * 128 * 3 * 1536 * 4096
    assert size_of(QWEN_235B) - size_of(QWEN_235B, sizes={"experts": experts}) == experts


def test_the_language_model_may_lie_in_a_section():
    nested = {"architectures": ["KimiK25ForConditionalGeneration"], "text_config": R1}
    assert size_of(nested) == size_of(R1)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "architecture MambaForCausalLM"),
        ({"layer_types": ["linear_attention"]}, "layers of type linear_attention"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization hqq"),
    ],
)
def test_what_it_does_not_know_is_named_and_not_guessed(change, said):
    with pytest.raises(UnknownModelError, match=said):
        loaded(LLAMA_70B | change)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_size", None),
        ("kv_lora_rank", None),
        ("num_hidden_layers", 10**9),
        ("num_attention_heads", 0),
        ("vocab_size", "many"),
        ("quantization_config", ["fp8"]),
    ],
)
def test_a_bad_key_is_named(key, value):
    with pytest.raises(BadConfigError) as caught:
        loaded(R1 | {key: value})
    assert caught.value.key == key
