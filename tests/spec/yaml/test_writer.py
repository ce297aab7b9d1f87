from hypothesis import given
from hypothesis import strategies as st

from orchestrator.spec.yaml.node import Bare
from orchestrator.spec.yaml.reader import read_text
from orchestrator.spec.yaml.writer import write_yaml

AWKWARD = [
    "true",
    "tRue",
    "null",
    "~",
    "",
    "!env HOME",
    "a: b",
    "# c",
    "1e3",
    "*x",
    "\u201cq\u201d",
]
TEXTS = st.sampled_from(AWKWARD) | st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0\ufffd")
)


@given(TEXTS)
def test_text_comes_back_as_the_same_text(text):
    found = read_text(write_yaml({"a": text, "b": {"c": [text]}}, comment=text), "t").plain()
    assert found == {"a": text, "b": {"c": [text]}}
    assert not (isinstance(found["a"], Bare) and text.lower() in ("true", "false"))
