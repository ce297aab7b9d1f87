# The messages of ATOM and atomesh. failures/signatures.py says what each list is for.

mark: '\[atom |/atom/|AsyncIOProcManager'
alive:
  - Model load done|Model warmup done|EngineCore fully initialized
wrappers:
  - 'run_engine: exception|Failed to initialize all EngineCores|\] proc died unexpectedly'
  - Received unexpected SHUTDOWN signal

signatures:
  - code: too-few-gpus
    pattern: exceeds available GPUs
    cause: the worker sees fewer GPUs than its layout needs
    remedy: >-
      Check gpus_per_node and devices in the cluster file. Under SLURM, request the GPUs with
      slurm.gres.
  - code: not-a-prefill
    pattern: is not a prefill \(kv_role
    cause: the router expected a prefill worker, but that worker's transfer config has another role
    remedy: >-
      Check whether another server listens on that port, and whether the image's ATOM accepts this
      kv-transfer-config.
  - code: no-transfer-params
    kind: transfer
    pattern: response missing kv_transfer_params
    cause: prefill did not offer its KV cache, so its connector is not running
    remedy: Look for Mooncake's errors in prefill's log.
