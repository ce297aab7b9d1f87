# AITER, AMD's kernel library, which compiles kernels on first use.

alive:
  - finish build \[
  - '\[aiter\] import \['
errors:
  - ^\[AITER\] \S+\.(cu|cuh|h|cpp):\d
vague:
  - failed jit build|build \[?module_\w+\]? .*failed
harmless:
  - No module named 'aiter\.jit\.module_  # This error only makes AITER start a build.
  - Current hipcc not support

signatures:
  - code: aiter-lock
    kind: hang
    pattern: waiting for baton release at (?P<path>\S+)
    cause: the worker waits for AITER's lock $path, whose holder is still compiling or has died
    remedy: >-
      If no compiler (hipcc, ninja) runs on that node, the lock is stale: remove $path, in the
      container if there is one, and start again. Do not share AITER's folders between nodes.
  - code: aiter-moe-fault
    may_be_effect: true
    pattern: Memory access fault by GPU
    near: \[aiter\] \[fused_moe\]
    cause: a GPU kernel accessed memory outside its buffers, just after AITER had chosen its fused MoE kernel
    remedy: &without-aiter-moe
      sglang: Try another layout, which changes the kernel's shape, or SGLANG_USE_AITER=0.
      vllm: Try another layout, which changes the kernel's shape, or VLLM_ROCM_USE_AITER_MOE=0.
      any: Try another layout, which changes the kernel's shape, or another image.
  - code: aiter-no-gemm
    pattern: device_gemm with the specified compilation parameters does not support
    cause: AITER has no kernel for this matrix shape
    remedy: *without-aiter-moe
  - code: aiter-no-attention
    pattern: cannot get heuristic kernel
    cause: AITER has no kernel for this mix of dtypes and heads
    remedy: Try another KV cache dtype, layout or attention backend.
