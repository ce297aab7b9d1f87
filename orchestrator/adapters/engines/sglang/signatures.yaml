# The messages of SGLang and its router. failures/signatures.py says what each list is for.

mark: 'sglang|\[[\d :-]{19}( [A-Z_]+\d+)*\] |Received sigquit'
alive:
  - (Prefill|Decode) batch\b
  - Load weight (begin|end)|[Cc]apture [\w ]*graph (begin|end)|max_total_num_tokens=
  - fired up and ready
vague:
  - '[Ww]atchdog timeout \('
  - 'Initialization failed\. warmup error'
  - scheduler died during initialization|crashed with exit code
  - ^Scheduler( or DataParallelController)? \d+ terminated with -\d
  - (Prefill|Decode) (bootstrap|handshake|transfer) failed
  - there are other ranks that didn't finish loading
wrappers:
  - \w+ hit an exception
  - Received sigquit from a child process|SIGQUIT received
  - 'Initialization failed\. Please see'
harmless:
  - Ignore import error|Failed to import (amdsmi|pynvml|from custom_ar)|Setup Custom allreduce failed
  - ^server_args=

signatures:
  - code: no-room-for-cache
    pattern: Please try to increase --mem-fraction-static|weights leave no GPU memory for the KV
    cause: the weights leave no GPU memory for the KV cache
    remedy: Raise --mem-fraction-static, or give the worker more GPUs.
  - code: gpu-in-use
    pattern: The memory capacity is unbalanced
    cause: another process holds memory on some of the worker's GPUs
    remedy: Run `orch doctor` to see which process holds the memory.
  - code: derived-port-in-use
    pattern: Port is already in use|\w+ at \d+ is not available
    cause: another process listens on a port that SGLang derives from the worker's port
    remedy: Find that process with `ss -ltnp` on the host, or change ports in the cluster file.
  - code: chunk-above-dispatch
    pattern: must be (larger or equal to chunked_prefill_size|>= the per-rank MoRI dispatch)
    cause: a rank's prefill chunk is larger than MoRI's dispatch limit
    remedy: Raise limits.dispatch_tokens, or lower limits.chunked_prefill_size.
  - code: no-requests-per-rank
    pattern: max_running_request is zero
    cause: there are fewer running requests than DP ranks
    remedy: Raise limits.max_running_requests to the worker's GPU count.
  - code: no-weights
    pattern: Cannot find any model weights
    cause: the model's folder has no weights
    remedy: Check model in the topology, and model_dir in the cluster file.
  - code: request-without-room
    pattern: req\.bootstrap_room should not be None  # SGLang 1.0 survives this.
    cause: a request went straight to a prefill worker, and not through the router
    remedy: Send requests to the URL that `orch status` shows.
  - code: step-timeout
    pattern: '[Ww]atchdog timeout \('
    cause: one step took longer than the watchdog allows
    remedy: >-
      Look for an earlier error on the worker's other ranks. If the worker was compiling kernels,
      raise --watchdog-timeout.
  - code: kv-mismatch
    pattern: (Page size|KV cache dtype|Transfer backend|state component count) mismatch
    cause: prefill and decode lay out or move the KV cache differently
    remedy: Give both the same page-size, kv-cache-dtype, transfer backend and speculative flags.
  - code: warm-up-failed
    pattern: 'Initialization failed\. warmup error'
    cause: SGLang's own warm-up request failed or timed out
    remedy: >-
      Look for an earlier error in the worker's log. If the worker was compiling kernels, raise
      SGLANG_WARMUP_TIMEOUT.
  - code: rank-killed
    pattern: 'scheduler died during initialization \(exit code: -9\)'
    cause: a rank was killed with SIGKILL while it loaded
    remedy: >-
      Linux sends SIGKILL when host memory runs out. Check `dmesg` on that host, and the job's
      memory limit.
  - code: child-killed
    kind: child
    pattern: '(crashed with exit code|died during initialization \(exit code:) -(?P<signal>\d{1,2})\b'
  - code: child-killed
    kind: child
    may_be_effect: true  # SGLang also logs this for the children that it kills as it shuts down.
    pattern: '^Scheduler( or DataParallelController)? \d+ terminated with -(?P<signal>\d{1,2})\b'
  - code: bootstrap-failed
    kind: transfer
    pattern: (Prefill bootstrap|Decode handshake) failed
    remedy: Decode must reach prefill's bootstrap port. Check interface in the cluster file.
  - code: transfer-failed
    kind: transfer
    pattern: (Prefill|Decode) transfer failed
    remedy: >-
      Check rdma_devices in the cluster file, and the log of the worker at the other end of the
      transfer.
  - code: no-workers
    kind: transfer
    pattern: all circuits open or unhealthy|No available (prefill|decode) workers
    remedy: >-
      The router has marked its workers as unavailable. Look for the first error in the workers'
      logs.
