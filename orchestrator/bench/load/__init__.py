"""The load generator, which sends streaming requests and times each chunk of their answers.

`generator.py` runs in the controller. It starts one or more load processes, here or on a node, and
exchanges the `messages.py` with them. A load process (`process.py`) runs a `Client`, which keeps a
`Connection` for each concurrent stream. A `Stream` parses and times one answer.
"""
