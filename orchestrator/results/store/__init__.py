"""Reads and writes orch's files, in ways that survive a crash, a full disk and NFS.

`run_folder` owns the name of every file in a run's folder, and is the place to start. The state of
deployments is also stored with `files`, `lock` and `migrations`.
"""
