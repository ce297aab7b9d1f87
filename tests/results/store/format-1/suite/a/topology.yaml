name: a
engine_version: 0.5.12
description: SmolLM2-135M on the CPU, one prefill and one decode, with Mooncake over TCP
engine: sglang
model: HuggingFaceTB/SmolLM2-135M-Instruct
labels: {hardware: cpu, model: smollm2, precision: fp32}
sweep:
  isl: 64
  osl: 8
  concurrency: [2]
  num_prompts: 2
  warmups: 0
  canary:
    questions:
      - {ask: 'What is the capital of France?', answer: [Paris]}
      - {ask: 'What is the capital of Italy?', answer: [Rome]}
    max_tokens: 12
prefill:
  workers: 1
  parallel: TP1
  mtp: 0
  limits:
    max_running_requests: 16
    context_length: 2048
    max_total_tokens: 8192
  flags:
    device: cpu
    dtype: float32
    attention-backend: torch_native
    grammar-backend: none
    disable-cuda-graph: true
    disable-overlap-schedule: true
    disaggregation-transfer-backend: mooncake
    enable-metrics: true
  env:
    SGLANG_USE_CPU_ENGINE: '1'
    TORCHDYNAMO_DISABLE: '1'
    MC_FORCE_TCP: '1'
    OMP_NUM_THREADS: '1'
    DO_NOT_TRACK: '1'
decode:
  workers: 1
  parallel: TP1
  mtp: 0
  limits:
    max_running_requests: 16
    context_length: 2048
    max_total_tokens: 8192
  flags:
    device: cpu
    dtype: float32
    attention-backend: torch_native
    grammar-backend: none
    disable-cuda-graph: true
    disable-overlap-schedule: true
    disaggregation-transfer-backend: mooncake
    enable-metrics: true
  env:
    SGLANG_USE_CPU_ENGINE: '1'
    TORCHDYNAMO_DISABLE: '1'
    MC_FORCE_TCP: '1'
    OMP_NUM_THREADS: '1'
    DO_NOT_TRACK: '1'
