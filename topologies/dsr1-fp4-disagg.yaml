name: dsr1-fp4-disagg
description: DeepSeek-R1 FP4 on MI355X, DEP8 prefill and DEP8 decode
extends: recipes/dsr1-fp4-mi355x-sglang.yaml
mode: throughput  # as InferenceX measures it, with settings that make the text meaningless

prefill: {workers: 1, parallel: DEP8, combine_dtype: fp8_direct_cast}
decode:  {workers: 1, parallel: DEP8, combine_dtype: fp8, mtp: 0}

sweep: {isl: 8192, osl: 1024, concurrency: [128, 256, 512]}
