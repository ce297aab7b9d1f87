# The limits of a node or a container.

vague:
  - &killed '^(\S+: line \d+: +\d+ )?Killed($|  )'  # This is how a shell reports SIGKILL.

signatures:
  - code: port-in-use
    pattern: '[Aa]ddress already in use|EADDRINUSE'
    cause: something else listens on one of its ports
    remedy: See `ss -ltnp` there, or change ports in the cluster file.
  - code: shm-full
    pattern: >-
      creating shared memory segment .*No space left|Insufficient space in /dev/shm|/dev/shm\S*.* No space left
    cause: /dev/shm is full
    remedy: See `df -h /dev/shm` there. A container needs --ipc=host, or a larger --shm-size.
  - code: shm-unusable
    pattern: Error while (creating|attaching to) shared memory segment
    remedy: See `df -h /dev/shm` there. A container needs --ipc=host, or a larger --shm-size.
  - code: disk-full
    pattern: No space left on device|Disk quota exceeded
    cause: a disk or /dev/shm is full
    remedy: See `df -h` there. Kernel caches go to the home folder, and logs to work_dir.
  - code: bus-error
    pattern: Bus error|SIGBUS
    remedy: A full /dev/shm can do this, and so can a mapped file that was cut short. See `df -h`.
  - code: thread-limit
    pattern: >-
      can't start new thread|Thread creation failed: Resource|pthread_create failed|thread: Resource temporarily|ThreadPoolBuildError.*(WouldBlock|Resource temp)
    cause: it could not start another thread, which a limit on tasks usually explains
    remedy: >-
      See `ulimit -u`, and pids.max of its cgroup or container. To use fewer threads, set
      OMP_NUM_THREADS and RAYON_NUM_THREADS in env.
  - code: file-limit
    kind: transfer
    pattern: Too many open files
    cause: it reached its limit on open files
    remedy: Raise ulimits.nofile in the cluster file or, with no container, the user's hard limit.
  - code: host-memory
    pattern: "oom[-_]kill event|task \\d+: Out Of Memory|DefaultCPUAllocator: can't allocate memory"
    cause: it ran out of host memory
    remedy: Under SLURM, ask for more memory. Otherwise see what else uses the node's.
  - code: killed
    may_be_effect: true
    pattern: *killed
    remedy: The kernel does that for want of host memory, and so does kill -9. See `dmesg` there.
