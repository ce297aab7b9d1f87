# What InferenceX's env.sh and server_sglang.sh set for every model, at commit 843c6254.
engine: sglang
flags: {trust-remote-code: true}

router:
  flags:
    policy: random
    prefill-policy: random
    decode-policy: random
    cb-timeout-duration-secs: 15
    retry-max-retries: 3

dispatch_dtype: auto
combine_dtype: auto  # The scripts pass an empty dtype, which SGLang treats as auto.

env:
  PYTHONPATH: /sgl-workspace/aiter
  PYTHONDONTWRITEBYTECODE: 1
  AITER_LOG_LEVEL: ERROR
  NCCL_BLOCKING_WAIT: 1
  TORCH_NCCL_BLOCKING_WAIT: 1  # On ROCm 7.2.0, NCCL's watchdog would break graph capture.
  MORI_APP_LOG_LEVEL: WARNING
  MORI_ENABLE_SDMA: !expr true if flag("enable-two-batch-overlap") else none
  MORI_EP_LAUNCH_CONFIG_MODE: AUTO
  MORI_IO_QP_MAX_CQE: 32768
  MORI_IO_QP_MAX_SEND_WR: 16384
  MORI_IO_QP_MAX_SGE: 2
  MORI_IO_SQ_BACKOFF_TIMEOUT_US: 50000
  MORI_IO_TC_DISABLE: 0
  MORI_SHMEM_MODE: ISOLATION
  SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: 3600
  SGLANG_DISAGGREGATION_WAITING_TIMEOUT: 3600
  SGLANG_ENABLE_OVERLAP_PLAN_STREAM: 0
  SGLANG_HEALTH_CHECK_TIMEOUT: 600
  SGLANG_LOG_MS: true
  SGLANG_MORI_NUM_WORKERS: 4
  SGLANG_MORI_QP_PER_TRANSFER: 4
  SGLANG_USE_AITER: 1

limits:
  kernel_switch_threshold: 2 * (decode.dispatch_tokens // (decode.mtp + 1))

cases:
  - when: {role: prefill}
    limits: {dispatch_tokens: 8192, moe_max_input_tokens: 32768}
  - when: {role: decode}
    limits: {dispatch_tokens: 512 * (mtp + 1), moe_max_input_tokens: 2703}
  - when: {role: decode, layout: DEP}
    limits: {dispatch_tokens: max_running_requests // gpus * (mtp + 1)}
  - when: {engine_version: "<1.0"}
    env: {SGLANG_DISAGGREGATION_NUM_PRE_ALLOCATE_REQS: 32, SGLANG_ENABLE_SPEC_V2: 1}
  - when: {mode: [serving, accuracy]}
    limits: {moe_max_input_tokens: null}
