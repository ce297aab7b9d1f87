# What InferenceX's scripts change for DeepSeek-V4-Pro's agentic replay, at commit 843c6254.
sweep: {trace: agentx, duration: 3600}

flags: {enable-metrics: true}
env: {MORI_IO_SQ_BACKOFF_TIMEOUT_US: 500000}
prefill: {flags: {disable-radix-cache: null}}

router:
  flags:
    policy: consistent_hashing  # The image's router has this policy, and release 0.3.2 does not.
    dp-aware: true
    cache-threshold: 0.3
    balance-abs-threshold: 2
    balance-rel-threshold: 1.1
    disable-circuit-breaker: true
    health-check-interval-secs: 30
    health-check-timeout-secs: 600
    health-failure-threshold: 100
    prefill-policy: null
    decode-policy: null
    cb-timeout-duration-secs: null
    retry-max-retries: null

cases:
  # Decode accepts a fixed share of the draft tokens, even if they are wrong.
  - when: {role: decode, mtp: true, mode: throughput}
    env:
      SGLANG_SIMULATE_ACC_LEN: !expr 1.79 if mtp == 1 else 2.27 if mtp == 2 else 2.49 if mtp == 3 else none
      SGLANG_SIMULATE_ACC_METHOD: !expr ("match-expected" if mtp <= 3 else none)
      SGLANG_SIMULATE_ACC_TOKEN_MODE: !expr ("real-draft-token" if mtp <= 3 else none)
