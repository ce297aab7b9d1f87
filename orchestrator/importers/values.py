"""Values of command lines, as a topology writes them."""

import contextlib
import json
import re
from typing import Any

from orchestrator.importers.source import as_written
from orchestrator.spec.yaml.reader import MAX_DEPTH

Document = dict[str, Any]  # a topology, or a part of one, as it is to be written


def word_value(text: str) -> Any:
    """JSON text becomes a map, which reads better."""
    is_shallow = text.count("{") + text.count("[") < MAX_DEPTH // 2
    if text.startswith("{") and is_shallow and not re.search("null|NaN|Infinity", text):
        with contextlib.suppress(ValueError):
            return json.loads(text) or text
    return as_written(text)


def present(**keys: Any) -> Document:
    """Leaves out the keys that say nothing. False and 0 do say something."""
    return {key: value for key, value in keys.items() if value not in (None, {}, [])}
