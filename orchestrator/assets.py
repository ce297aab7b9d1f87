"""Where the shipped topologies and templates are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries them inside the package; a checkout keeps them at its root.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

TOPOLOGIES = _ROOT / "topologies"
TEMPLATES = _ROOT / "templates"
