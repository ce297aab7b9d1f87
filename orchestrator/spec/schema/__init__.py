"""The keys that users may write in their files, as pydantic models.

`topology` and `cluster` define the two kinds of file, and `sweep` defines the sections of a
topology that say how to measure it. The other modules hold the types of their fields. A model's
docstring is shown to users, as its description in the output of `orch schema`.

To add a key, add a field with a default to its model, and document it in `docs/`. A key of `Sweep`
also needs a `Tag`. These models are stored in run folders, so never rename or remove a field.
"""
