"""The keys that users may write in their files, as pydantic models.

`topology` and `cluster` define the two kinds of file, and `sweep` defines the sections of a
topology that say how to measure it. The other modules hold the types of their fields. Users read
the docstrings of the models and of their fields, in `orch schema` and in the manual's reference.

To add a key, add a field with a default and a docstring, and run `scripts/generate-docs`. If the
field's own default is not the whole truth, end the docstring with "Default: ...". A key of `Sweep`
also needs a `Tag`. These models are stored in run folders, so never rename or remove a field.
"""
