# Python, the shell, PyTorch's launchers, SLURM and MPI. ../signatures.py says what each list is for.

alive:
  - '"POST /\S* HTTP/[\d.]+" 200'
  - Application startup complete
errors:
  - 'what\(\): '
  - 'Assertion .* failed'
  - panicked at
  - error while loading shared libraries
  - symbol lookup error
  - command not found
  - '^\S+: (line )?\d+: .*(unbound variable|parameter (null or )?not set|[Bb]ad substitution|[Ss]yntax error)'
  - '^\S+: (line )?\d+: .*: (not found|No such file or directory|Permission denied)$'
vague:
  - SIG(SEGV|BUS|ILL|FPE)\b
  - Segmentation fault|Bus error|Illegal instruction
  - CalledProcessError
  - The set-up script failed
  - ^(EOFError|BrokenPipeError|ConnectionResetError)
  - terminated with (signal|exit code)
wrappers:
  - 'Fatal Python error: Aborted'
  - terminate called
  - ChildFailedError
  - terminated with the following error
  - 'failed \(exitcode: '
  - 'srun: error: .*(Exited with|Killed|Terminated)'
  - noticed that process rank|mpirun detected that
harmless:
  - CancelledError
  - ^KeyboardInterrupt
  - ^SystemExit
  - Event loop is closed
  - Failed to check the "should dump" flag

signatures:
  - code: bad-flag
    pattern: 'error: (unrecognized arguments|argument -|ambiguous option)'
    cause: the installed engine does not accept one of the flags
    remedy: >-
      Set engine_version to the version in the image. `orch doctor TOPOLOGY` checks the flags
      without a launch.
  - code: no-engine
    pattern: '(?m:Error while finding module specification|: No module named [\w.]+$|^cannot run )'
    cause: the engine is not installed where it was started
    remedy: Check image in the topology, and python in the cluster file.
  - code: setup-failed
    pattern: The set-up script failed
    may_be_effect: true
    remedy: >-
      The engine never started. The earlier lines of the log come from the topology's setup script,
      or from frontend.install.
  - code: no-module
    pattern: "ModuleNotFoundError: No module named '(?P<module>[\\w.]+)'"
    cause: Python cannot find the module $module
    remedy: Use an image that has the module, or remove the setting that needs it.
  - code: mixed-builds
    pattern: 'ImportError: .*undefined symbol'
    cause: a compiled module was built against another version of a library than the one installed
    remedy: >-
      Use an unchanged image. Check whether a mount or PYTHONPATH replaces some of the image's
      files.
  - code: no-model
    pattern: GatedRepoError|RepositoryNotFoundError|LocalEntryNotFoundError|HFValidationError
    cause: the model is not in a folder on that host, and could not be downloaded
    remedy: Put the model under the cluster's model_dir, or set HF_TOKEN on the nodes.
  - code: damaged-model
    pattern: 'SafetensorError: Error while deserializing header'
    cause: a file of the model is damaged or cut short
    remedy: Download the model again. `orch doctor TOPOLOGY` lists truncated files.
  - code: job-ended
    pattern: CANCELLED AT .* DUE TO (?P<why>TIME LIMIT|NODE FAILURE|PREEMPTION)
    cause: SLURM ended the job, and gave $why as its reason
    remedy: Submit the job again.
