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
    cause: the installed engine does not take one of its flags
    remedy: Make engine_version that of the image. `orch doctor T` tries the flags without a launch.
  - code: no-engine
    pattern: '(?m:Error while finding module specification|: No module named [\w.]+$|^cannot run )'
    cause: the engine is not installed where it was started
    remedy: Check image, and python in the cluster file.
  - code: setup-failed
    pattern: The set-up script failed
    may_be_effect: true
    remedy: The lines before that are from setup, or from frontend.install. The engine never started.
  - code: no-module
    pattern: "ModuleNotFoundError: No module named '(?P<module>[\\w.]+)'"
    cause: Python cannot find the module $module
    remedy: Use an image that has it, or drop the setting that needs it.
  - code: mixed-builds
    pattern: 'ImportError: .*undefined symbol'
    cause: a compiled module was built against another version of a library than the one installed
    remedy: Use an image as it was built. Check for mounts or a PYTHONPATH that replace a part of it.
  - code: no-model
    pattern: GatedRepoError|RepositoryNotFoundError|LocalEntryNotFoundError|HFValidationError
    cause: the model is not in a folder there, and could not be downloaded
    remedy: Put it under model_dir, or give the nodes HF_TOKEN.
  - code: damaged-model
    pattern: 'SafetensorError: Error while deserializing header'
    cause: a file of the model is damaged or cut short
    remedy: Download it again. `orch doctor T` names short files.
  - code: job-ended
    pattern: CANCELLED AT .* DUE TO (?P<why>TIME LIMIT|NODE FAILURE|PREEMPTION)
    cause: SLURM ended the job, and gave $why as its reason
    remedy: Submit it again.
