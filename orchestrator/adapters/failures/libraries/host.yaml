# The limits of a node or a container.

vague:
  - &killed '^(\S+: line \d+: +\d+ )?Killed($|  )'  # This is how a shell reports SIGKILL.

signatures:
  - code: port-in-use
    pattern: '[Aa]ddress already in use|EADDRINUSE'
    cause: another process listens on a port that this process needs
    remedy: Find that process with `ss -ltnp` on the host, or change ports in the cluster file.
  - code: shm-full
    pattern: >-
      creating shared memory segment .*No space left|Insufficient space in /dev/shm|/dev/shm\S*.* No space left
    cause: /dev/shm is full
    remedy: Run `df -h /dev/shm` on that host. A container needs --ipc=host, or a larger --shm-size.
  - code: shm-unusable
    pattern: Error while (creating|attaching to) shared memory segment
    remedy: Run `df -h /dev/shm` on that host. A container needs --ipc=host, or a larger --shm-size.
  - code: disk-full
    pattern: No space left on device|Disk quota exceeded
    cause: a disk or /dev/shm is full
    remedy: >-
      Run `df -h` on that host. Kernel caches go to the home folder, and logs to the cluster's
      work_dir.
  - code: bus-error
    pattern: Bus error|SIGBUS
    remedy: >-
      A full /dev/shm or a truncated memory-mapped file can cause SIGBUS. Check `df -h` on that
      host.
  - code: thread-limit
    pattern: >-
      can't start new thread|Thread creation failed: Resource|pthread_create failed|thread: Resource temporarily|ThreadPoolBuildError.*(WouldBlock|Resource temp)
    cause: the process could not start another thread, usually because of a limit on tasks
    remedy: >-
      Check `ulimit -u`, and pids.max of the process's cgroup or container. To use fewer threads,
      set OMP_NUM_THREADS and RAYON_NUM_THREADS in env.
  - code: file-limit
    kind: transfer
    pattern: Too many open files
    cause: the process reached its limit on open files
    remedy: Raise ulimits.nofile in the cluster file or, with no container, the user's hard limit.
  - code: host-memory
    pattern: "oom[-_]kill event|task \\d+: Out Of Memory|DefaultCPUAllocator: can't allocate memory"
    cause: the process ran out of host memory
    remedy: Under SLURM, request more memory. Otherwise check what else uses the node's memory.
  - code: killed
    may_be_effect: true
    pattern: *killed
    remedy: >-
      The process got SIGKILL, which the host's out-of-memory killer or a kill -9 sends. Check
      `dmesg` on that host.
