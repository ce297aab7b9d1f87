# What InferenceX's env.sh and server.sh set for every model, at commit 820adf23.
engine: sglang
flags: {trust-remote-code: true}
router:
  flags:
    policy: random
    prefill-policy: random
    decode-policy: random

dispatch_dtype: auto
env:
  PYTHONPATH: /sgl-workspace/aiter
  SGLANG_USE_AITER: 1
  SGLANG_LOG_MS: true
  SGLANG_ENABLE_OVERLAP_PLAN_STREAM: 0
  SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: 3600
  SGLANG_DISAGGREGATION_WAITING_TIMEOUT: 3600
  SGLANG_MORI_QP_PER_TRANSFER: 4
  SGLANG_MORI_NUM_WORKERS: 4
  MORI_APP_LOG_LEVEL: INFO
  MORI_EP_LAUNCH_CONFIG_MODE: AUTO
  MORI_SHMEM_MODE: ISOLATION
  MORI_ENABLE_SDMA: !expr true if flag("enable-two-batch-overlap") else none
  MORI_IO_QP_MAX_SEND_WR: 16384
  MORI_IO_QP_MAX_CQE: 32768
  MORI_IO_QP_MAX_SGE: 4
  MORI_IO_SQ_BACKOFF_TIMEOUT_US: 50000
  MORI_IO_TC_DISABLE: 0
limits:
  kernel_switch_threshold: 2 * (decode.dispatch_tokens // (decode.mtp + 1))

cases:
  - when: {role: [prefill, server]}
    combine_dtype: fp8_direct_cast
    limits: {dispatch_tokens: 8192, moe_max_input_tokens: 32768}
  - when: {role: decode}
    combine_dtype: fp8
    limits:
      dispatch_tokens: 512 * (mtp + 1)
      moe_max_input_tokens: 2703 * (mtp + 1)
  - when: {role: [prefill, server], layout: DEP}
    limits: {moe_max_input_tokens: dispatch_tokens * gpus // 2}
  - when: {role: decode, layout: DEP}
    limits:
      dispatch_tokens: max_running_requests // gpus * (mtp + 1)
      moe_max_input_tokens: dispatch_tokens // (mtp + 1) * gpus * 7 // 10 * (mtp + 1)
  - when: {engine_version: <1.0}
    env:
      SGLANG_ENABLE_SPEC_V2: 1
      SGLANG_DISAGGREGATION_NUM_PRE_ALLOCATE_REQS: 32
  - when: {mode: [serving, accuracy]}
    limits: {moe_max_input_tokens: null}
