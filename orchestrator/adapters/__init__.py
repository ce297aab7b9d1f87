"""What orch knows about outside programs. Nothing here starts a process or opens a connection.

    engines/      SGLang, vLLM and the others: their flags, rules, memory use and metrics
    frontends/    the routers that take requests and pass them to the workers
    services/     the programs that run beside the workers, such as etcd
    containers/   how Docker, Podman, Apptainer and Pyxis wrap a command
    models/       the sizes of a model's weights and KV cache, from its config.json
    failures/     what a log says about why a process failed

The modules at this level hold what several kinds of adapter share. Each folder's `__init__.py`
says how to add one more of its kind.
"""
