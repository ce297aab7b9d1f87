name: dsr1-fp4-disagg-tp8
description: DeepSeek-R1 FP4 on MI355X, TP8 prefill and TP8 decode, for low latency
extends: recipes/dsr1-fp4-mi355x-sglang.yaml
mode: throughput  # as InferenceX measures it, with settings that make the text meaningless

prefill: {workers: 1, parallel: TP8}
decode:  {workers: 1, parallel: TP8}

sweep: {isl: 8192, osl: 1024, concurrency: [1, 2, 4, 8]}
