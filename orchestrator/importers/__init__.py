"""Turns other tools' files into topologies. Nothing in those files is ever executed.

    another tool's files --readers--> Description --writer--> topologies, suites, a cluster file

Start with `description.py`, which defines what every reader returns. A reader knows one format and
writes no YAML. It leaves an engine's flags to `engine_flags.py`, which parses them and turns the
sizes among them into a parallel layout. `writer.py` alone knows how a topology is laid out.

To import one more format, add a reader to `readers/` and call it from `orchestrator.api`.
"""
