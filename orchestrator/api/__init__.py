"""orch's public Python interface, on which the command line is built. See docs/reference/python.md.

The public names are listed in __init__.pyi. Each is imported on first use, so that a short command
does not wait for the libraries of a long one. To add a use case, write its function in the module
of its kind, and list it there.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
