"""The generated pages of the reference match the code."""

import re

from scripts.reference_pages import pages


def test_the_generated_pages_are_up_to_date():
    stale = [path.name for path, text in pages().items() if path.read_text() != text]
    assert not stale, "Run scripts/generate-docs."


def test_every_command_option_key_and_rule_has_a_description():
    for text in pages().values():
        assert re.findall(r"^\| ([^|]+) \|  \|", text, re.MULTILINE) == []
