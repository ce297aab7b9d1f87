# What to serve. Check it with `orch plan topology.yaml`, and simulate it with
# `orch run topology.yaml --sim`.
name: my-deployment

# The recipe has the engine, model, image, flags, variables and limit formulas.
extends: recipes/dsr1-fp4-mi355x-sglang.yaml

# parallel is TP, TEP, DEP or DTP, and the GPU count of one worker.
prefill:
  workers: 1
  parallel: DEP8
  combine_dtype: fp8_direct_cast
decode:
  workers: 1
  parallel: DEP8
  combine_dtype: fp8
  mtp: 0
  limits: {dispatch_tokens: 256}  # Fewer are reported to give wrong text.
  # flags: {mem-fraction-static: 0.9}
  # env: {MORI_APP_LOG_LEVEL: DEBUG}

# The recipe has InferenceX's published limits. These leave out its MoE cap in every mode, since it
# can drop tokens, and give both roles one context.
limits: {moe_max_input_tokens: null, context_length: 9217}

# The limits of DEP workers are derived from the highest concurrency.
sweep: {isl: 8192, osl: 1024, concurrency: [128, 256, 512]}

# This gives real answers. InferenceX's published figures are for experts that are routed at
# random, which makes the text meaningless. To benchmark in that way, run dsr1-fp4-disagg, or add:
# mode: throughput
