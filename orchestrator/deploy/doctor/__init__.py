"""Checks every node before a launch, since a second here can save half an hour of model loading.

`survey.py` asks each node what it has, and `hardware.py` and `fabric.py` parse the answers.
`examine.py` then checks the nodes against a plan, with the pure checks of `checks.py`, and
`software.py` checks the images. To add a check, yield one more `Check` from either examination,
and list it in docs/reference/hosts-and-containers.md.
"""
