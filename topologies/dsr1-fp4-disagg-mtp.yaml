name: dsr1-fp4-disagg-mtp
description: DeepSeek-R1 FP4 on MI355X, DEP8 prefill and DEP8 decode with one MTP step
extends: dsr1-fp4-disagg.yaml
mode: throughput

decode: {mtp: 1}
