"""Locates the topologies and templates that ship with orch, and renders the templates."""

import functools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has these folders inside the package, and a checkout has them at its root.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

TOPOLOGIES = _ROOT / "topologies"
TEMPLATES = _ROOT / "templates"


def render_template(name: str, **values: object) -> str:
    """Render the shipped Jinja template `name` with these values.

    An HTML template escapes its values. A shell template must quote them with the `quote` filter.
    """
    return _load_template(name).render(values)


@functools.cache
def _load_template(name: str) -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        autoescape=".html" in name,
    )
    environment.filters["quote"] = lambda value: shlex.quote(str(value))
    return environment.get_template(name)
