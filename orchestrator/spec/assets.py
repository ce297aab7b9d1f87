"""The shipped topologies and templates."""

import functools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries them inside the package; a checkout keeps them at its root.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

TOPOLOGIES = _ROOT / "topologies"
TEMPLATES = _ROOT / "templates"


def render_template(name: str, **values: object) -> str:
    """HTML is escaped. In a shell script, the `quote` filter makes a word of any text."""
    return _template(name).render(values)


@functools.cache
def _template(name: str) -> "jinja2.Template":
    import jinja2

    templates = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        autoescape=".html" in name,
    )
    templates.filters["quote"] = lambda value: shlex.quote(str(value))
    return templates.from_string((TEMPLATES / name).read_text(encoding="utf-8"))
