"""Reads one multi-node key of an InferenceX master config, and describes it as a suite.

A key names a model and an image, and lists rows, each with its workers and concurrencies.
`master.py` has that format. AMD's keys run through InferenceX's own scripts: see `amd.py`, and
`models.py` for the second file that they need. NVIDIA's keys name srtctl recipes: see `nvidia.py`.
"""

from orchestrator.importers.readers.inferencex.reader import read_inferencex

__all__ = ["read_inferencex"]
