# DeepSeek-R1 FP4 on MI355X with SGLang 1.0. Its launch lines have been parsed, and never run.
extends: dsr1-fp4-mi355x-sglang.yaml

engine_version: 1.0.1
# Named by the pattern of earlier releases. Check that your registry has it.
image: lmsysorg/sglang:v1.0.1-rocm720-mi35x
