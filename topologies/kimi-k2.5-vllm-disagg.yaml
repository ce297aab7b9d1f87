# From InferenceX's benchmarks/multi_node/amd_utils/models_vllm.yaml, server_vllm.sh and env.sh (commit 843c6254f).
name: kimi-k2.5-vllm-disagg
description: Kimi-K2.5 FP4 on MI355X with vLLM, TP8 prefill and TP8 decode, over MoRI-IO

engine: vllm
engine_version: 0.35.0
extends: models/kimi-k2.5.yaml
model: amd/Kimi-K2.5-MXFP4
# This assumes that only the routed experts are quantized. `orch up` reads the checkpoint's own list.
model_config: {quantization_config: {quant_method: mxfp4}}
# vLLM 0.35.0's .buildkite/scripts/publish-release-images.sh pushes this tag. Its
# docker/Dockerfile.rocm has AITER, MoRI and Quark, and no router.
image: vllm/vllm-openai-rocm:v0.35.0
labels: {hardware: mi355x, model: kimik2.5, precision: fp4}
mode: throughput

prefill: {workers: 1, parallel: TP8}
decode:  {workers: 1, parallel: TP8, flags: {all2all-backend: mori_low_latency}}

sweep: {isl: 8192, osl: 1024, concurrency: [16, 64, 256]}
limits: {context_length: 32768, chunked_prefill_size: 32768, max_running_requests: 256}

flags:
  trust-remote-code: true
  kv-cache-dtype: fp8
  block-size: 1
  gpu-memory-utilization: 0.9
  mm-encoder-tp-mode: data
  no-enable-prefix-caching: true
  kv-transfer-config: {kv_connector: MoRIIOConnector, kv_connector_extra_config: {read_mode: true}}

env:
  VLLM_ROCM_USE_AITER: 1
  VLLM_ROCM_USE_AITER_RMSNORM: 1
  VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: INT4
  VLLM_DISABLE_REQUEST_ID_RANDOMIZATION: 1
  VLLM_ENGINE_READY_TIMEOUT_S: 3600
  HSA_NO_SCRATCH_RECLAIM: 1
  # Some NICs allow less (bnxt_re: about 4351). Override these in the cluster file's env.
  MORI_IO_QP_MAX_SEND_WR: 16384
  MORI_IO_QP_MAX_CQE: 32768
  MORI_IO_QP_MAX_SGE: 2
  MORI_IO_SQ_BACKOFF_TIMEOUT_US: 50000
  MORI_IO_TC_DISABLE: 0

router:
  # vllm-project/router's publish-release-images.sh pushes this tag, built from Dockerfile.router.
  image: vllm/vllm-router:v0.1.17
  flags: {policy: consistent_hash}
