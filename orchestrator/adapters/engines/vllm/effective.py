"""vLLM and ATOM share most of their flags, so they build their `Effective` here."""

from orchestrator.adapters.engines.settings import (
    EffectiveSettings,
    EffectiveValue,
    GroupSettings,
    as_map,
)
from orchestrator.adapters.engines.vllm import dialect
from orchestrator.adapters.engines.vllm.connectors import (
    EXTRA_CONFIG,
    KV_TRANSFER_CONFIG,
    MULTI,
    NIXL,
    connector_of,
    rendered_transfer,
)
from orchestrator.adapters.engines.vllm.dialect import BLOCK_SIZE, CONTEXT, MEMORY, SEQUENCES
from orchestrator.spec.plan import Key


def dialect_effective(
    settings: GroupSettings,
    kv_dtype: EffectiveValue[str],
    speculative_tokens: EffectiveValue[object],
    backends: list[EffectiveValue[str]],
) -> EffectiveSettings:
    """The caller passes the values that vLLM and ATOM read from different flags."""
    group, dtype = settings.group, Key("flag", "dtype")
    transfer = rendered_transfer(settings.ranks[0])
    read_mode = as_map(transfer.get(EXTRA_CONFIG)).get("read_mode") or None
    connector = transfer.get("kv_connector")
    connector = connector_of(group) if connector == MULTI else connector
    sizes = (SEQUENCES, dialect.STEP_TOKENS, BLOCK_SIZE)
    return EffectiveSettings(
        settings=settings,
        context_length=EffectiveValue(CONTEXT, settings.number(CONTEXT)),
        memory_fraction=EffectiveValue(MEMORY, settings.text(MEMORY)),
        requests_per_rank=EffectiveValue(SEQUENCES, settings.number(SEQUENCES)),
        dp=group.shape.dp,
        ep=group.shape.stage_gpus if settings.has(Key("flag", "enable-expert-parallel")) else 1,
        ranks_per_request_limit=1,
        sizes=[EffectiveValue(key, settings.number(key)) for key in sizes],
        backends=backends,
        kv_format=[
            kv_dtype,
            EffectiveValue(dtype, settings.text(dtype) or "auto"),
            EffectiveValue(KV_TRANSFER_CONFIG, connector, "kv_connector"),
            EffectiveValue(KV_TRANSFER_CONFIG, read_mode, "read_mode"),
            EffectiveValue(BLOCK_SIZE, settings.number(BLOCK_SIZE)),
        ],
        convertible=BLOCK_SIZE if connector == NIXL else None,
        speculative_tokens=speculative_tokens,
    )
