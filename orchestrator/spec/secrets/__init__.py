"""Keeps secrets out of everything that orch shows or stores.

A value is a secret if the user read it with `!env` (see `environment`), or if it looks like a
credential (see `recognition`). `marks` replaces both kinds with a placeholder that names an
environment variable.
"""
