# FlashInfer, DeepGEMM, Triton and PyTorch's extensions, which compile while a server starts.

errors:
  - '(?:\d|\)|\bg?cc1?(?:plus)?|\+\+|\bld|collect2): (?:fatal )?error\b'
  - nvcc fatal|ptxas (fatal|error)
  - 'ld: cannot find|undefined reference to'
vague:
  - Ninja build failed|Error building extension
  - NVCC compilation failed
  - 'ld returned \d+ exit status'

signatures:
  - code: missing-header
    pattern: "fatal error: '?(?P<header>[\\w./+-]+)'?(: No such file| file not found)"
    cause: a kernel is compiled at start-up, and the compiler cannot find $header
    remedy: Use an image with the development files that this backend needs, or another backend.
  - code: old-compiler
    pattern: 'nvcc fatal +: (Unknown option|Unsupported gpu architecture)'
    cause: a kernel is compiled at start-up, and this nvcc does not know an option or the GPU
    remedy: Point CUDA_HOME at the toolkit that PyTorch was built with, or use another image.
  - code: no-compiler
    pattern: 'Could not find nvcc|Failed to find C compiler|(nvcc|hipcc): (not found|No such file)'
    cause: a kernel is compiled at start-up, and there is no compiler
    remedy: Use an image with the toolkit, or set CUDA_HOME or CC.
  - code: compiler-killed
    pattern: 'FAILED: \[code=137\]|Killed signal terminated program'
    cause: a compiler was killed, as happens when many at once use up the host's memory
    remedy: Set MAX_JOBS=4 in env, or use an image with the kernels compiled.
  - code: flashinfer-versions
    pattern: flashinfer-(cubin|jit-cache) version .* does not match
    cause: FlashInfer's packages are of different versions
    remedy: Install the same version of every FlashInfer package.
  - code: triton-resources
    pattern: 'out of resource: shared memory'
    cause: a Triton kernel needs more on-chip memory than this GPU has
    remedy: Use another attention or MoE backend.
