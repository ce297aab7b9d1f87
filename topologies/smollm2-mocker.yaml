# Dynamo's real front end and its simulated workers, with no GPU. See docs/guides/dynamo.md.
name: smollm2-mocker
description: Dynamo with two mock prefill workers and one mock decode worker
engine: mocker
frontend: {type: dynamo, version: 1.6.1, discovery: file}
model: HuggingFaceTB/SmolLM2-135M-Instruct  # Only its config and tokenizer are read.
labels: {hardware: simulated, model: smollm2}

packing: true  # Workers share a host, so one host is enough.
prefill: {workers: 2}
decode: {workers: 1}

sweep: {isl: 512, osl: 64, concurrency: [4, 16]}
