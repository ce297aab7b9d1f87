name: dsr1-fp4-disagg-sglang1
description: DeepSeek-R1 FP4 on MI355X, DEP8 prefill and DEP8 decode, on SGLang 1.0
extends: [dsr1-fp4-disagg.yaml, recipes/dsr1-fp4-mi355x-sglang1.yaml]
mode: throughput
