# The layouts of InferenceX's dsr1-fp4-mi355x-sglang-disagg and -mtp configs (commit 820adf23).
name: dsr1-fp4-suite
description: The DeepSeek-R1 FP4 frontier on three MI355X nodes, with and without MTP
extends: recipes/dsr1-fp4-mi355x-sglang.yaml
mode: throughput  # as InferenceX measures it, with settings that make the text meaningless

prefill: {parallel: TP8}
decode:  {parallel: TP8}
sweep:   {isl: 8192, osl: 1024}

variants:
  - name: tp8
    sweep.concurrency: [1, 2, 4, 8]
    matrix: {decode.mtp: [0, 3], sweep.isl: [1024, 8192]}

  - name: tp8-2d-low
    decode.workers: 2
    sweep.concurrency: [2, 4, 8, 16, 32]
    matrix: {decode.mtp: [0, 3], sweep.isl: [1024, 8192]}

  - name: tp8-2d
    decode.workers: 2
    sweep.concurrency: [64, 128, 256]
    matrix: {decode.mtp: [0, 2], sweep.isl: [1024, 8192]}

  - &tp4
    name: tp4-2d
    prefill.parallel: TP4
    decode.workers: 2
    sweep.concurrency: [64, 128, 256]
    matrix: {sweep.isl: [1024, 8192]}
  - {<<: *tp4, name: tp4-2d-mtp, decode.mtp: 2, matrix: {sweep.isl: [1024]}}

  - &dep8
    name: dep8
    prefill.parallel: DEP8
    decode.parallel: DEP8
    sweep.concurrency: [128, 256, 512]
  - {<<: *dep8, name: dep8-mtp-512, decode.mtp: 1, sweep.concurrency: [128, 512]}
  - {<<: *dep8, name: dep8-mtp-256, decode.mtp: 1, sweep.concurrency: [64, 256]}

  - name: dep4
    prefill.parallel: DEP4
    decode.parallel: DEP8
    sweep: {isl: 1024, concurrency: [1024, 2048, 4096]}
    matrix: {decode.mtp: [0, 1]}

  - name: dep8-2p
    prefill: {workers: 2, parallel: DEP8}
    decode.parallel: DEP8
    sweep.concurrency: [1024, 2048, 4096]
    matrix: {decode.mtp: [0, 1]}
