"""The files that users write, the plan that they compile to, and the errors about both.

Each folder imports only from the folders above it in this list:

- `secrets` recognises secrets, and replaces them in text that orch shows or stores.
- `yaml` reads and writes YAML, and remembers the file and line of each value.
- `schema` defines the keys of topology, suite and cluster files.
- `loading` finds those files, and merges them with a command's options.
- `plan` is the compiler's output: every process, with its host, command and environment.
"""
