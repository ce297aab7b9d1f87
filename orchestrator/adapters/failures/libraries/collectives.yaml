# NCCL and RCCL, Gloo, and the all-to-all libraries DeepEP and MoRI.

errors:
  - NCCL WARN .*([Ff]ail|[Ee]rror|[Cc]ould not|[Uu]nable|mismatch)
  - 'non-zero status: \d'
vague:
  - 'NCCL error(:| in)'
  - 'non-zero status: 7 '  # NVSHMEM passes a failure up its stack with this status.
  - NVSHMEM API called before
  - Watchdog caught collective operation timeout
  - Connection (closed|reset) by peer|remote process exited|Broken pipe
harmless:
  - NCCL INFO
  - Missing "iommu=pt"
warnings:
  - NCCL WARN
  - Unable to resolve hostname to a \(local\) address
  - 'init failed for transport: IBGDA|neither nv_peer_mem, or nvidia_peermem'

signatures:
  - code: gloo-loopback
    pattern: connectFullMesh failed
    near: remote=\[127\.|Using the loopback
    cause: a rank offered Gloo a loopback address, which a rank on another node cannot reach
    remedy: Set interface in the cluster file, or GLOO_SOCKET_IFNAME, to a network that the nodes share.
  - code: gloo-unconnected
    pattern: connectFullMesh failed
    remedy: >-
      Check that the worker's other ranks are running, and that interface in the cluster file names
      a network that the nodes share.
  - code: no-interface
    pattern: "Unable to find address for: |Bootstrap : no socket interface found"
    cause: the configured network interface is not on this node, or has no address
    remedy: >-
      Compare interface in the cluster file, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME with `ip
      address` on that host.
  - code: rccl-scratch
    pattern: HSA_NO_SCRATCH_RECLAIM=1 must be set
    cause: this version of RCCL needs HSA_NO_SCRATCH_RECLAIM with this GPU's firmware
    remedy: Set HSA_NO_SCRATCH_RECLAIM=1 in env.
  - code: nccl-unexplained
    pattern: 'NCCL error(:| in).*(unhandled|internal error|invalid usage)'
    remedy: Set NCCL_DEBUG=WARN in env and start again, so that NCCL logs the reason.

  - code: deepep-dispatch-cap
    pattern: x\.size\(0\) <= num_max_dispatch_tokens_per_rank
    cause: a rank had more tokens in one step than DeepEP's low-latency buffer holds
    remedy:
      sglang: >-
        Raise SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK (128 if it is not set, and at most
        1024), or lower limits.max_running_requests.
      vllm: Lower --max-num-batched-tokens.
      any: Run fewer requests on each rank.
  - code: deepep-queue-depth
    pattern: nvshmem_qp_depth >=
    cause: NVSHMEM's queues are too short for DeepEP's dispatch tokens
    remedy: Set NVSHMEM_QP_DEPTH to at least twice the dispatch tokens plus 2.
  - code: deepep-timeout
    pattern: 'DeepEP error: (CPU recv )?timeout|DeepEP [\w ]*timeout'
    cause: a rank timed out in DeepEP while it waited for another rank
    remedy: >-
      The other rank may be dead, compiling or unreachable. Read the logs of the worker's other
      ranks.

  - code: mori-fault
    may_be_effect: true
    pattern: Memory access fault by GPU|illegal memory access|HSA_STATUS_ERROR_MEMORY
    launch: "moe.a2a.backend[ =]'?mori"
    cause: a GPU kernel accessed memory outside its buffers
    remedy: >-
      One known reason is a step with more tokens than MoRI dispatches, so try a higher
      limits.dispatch_tokens. If the same GPU always fails, report the node to your administrator.
  - code: mori-receive-buffer
    pattern: Total recv token overflow
    cause: more tokens arrived than MoRI's receive buffer holds
    remedy:
      sglang: Raise limits.dispatch_tokens, and unset SGLANG_MORI_PREALLOC_MAX_RECV_TOKENS.
      any: Run fewer tokens in a step.
  - code: mori-heap
    pattern: Out of static heap memory
    cause: MoRI's symmetric heap is full
    remedy: Raise MORI_SHMEM_HEAP_SIZE in env, or dispatch fewer tokens.
  - code: mori-combine
    pattern: Fp8BlockwiseQuant currently only supports
    cause: this MoRI has no blockwise FP8 combine for the kernel that it chose
    remedy:
      sglang: Set combine_dtype to bf16 or fp8_direct_cast.
      any: Use another combine dtype, or a newer MoRI.

  - code: lost-peer
    kind: casualty
    pattern: Connection (closed|reset) by peer|remote process exited|Broken pipe
    cause: the process lost a connection to another process
    remedy: Check the other processes' logs, and the network between their hosts.
  - code: collective-timeout
    kind: casualty
    pattern: Watchdog caught collective operation timeout
    cause: another rank never joined a collective
    remedy: Check the other processes' logs, and the network between their hosts.
