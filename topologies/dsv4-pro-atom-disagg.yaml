# From InferenceX's benchmarks/multi_node/amd_utils/server_atom.sh and env_atom.sh (commit 843c6254f).
name: dsv4-pro-atom-disagg
description: DeepSeek-V4-Pro on MI355X with ATOM, TP8 prefill and TP8 decode, over Mooncake
extends: recipes/dsv4-pro-mi355x-atom.yaml
mode: throughput
engine_version: 0.1.4.260610  # commit 087b82d9c, which InferenceX gives as this image's
# InferenceX's dsv4-fp4-mi355x-atom-disagg runs this image. ATOM's docker/Dockerfile builds it, with
# AITER, Mooncake and atomesh.
image: rocm/atom-dev:nightly_202606101403

prefill: {workers: 1, parallel: TP8}
decode:  {workers: 1, parallel: TP8}

limits: {max_running_requests: 256}
flags:
  gpu-memory-utilization: 0.85
  kv-transfer-config: {kv_connector: mooncake}
env:
  SAFETENSORS_FAST_GPU: 1
  LD_LIBRARY_PATH: /opt/venv/lib/python3.10/site-packages/mooncake:/opt/rocm/lib
router:
  flags: {policy: random, disable-health-check: true, disable-circuit-breaker: true}

sweep: {isl: 8192, osl: 1024, concurrency: [4, 16, 64]}
