"""Reads the text of a report without a browser."""

import html
import re

from orchestrator import api


def text_of(markup):
    without_code = re.sub(r"<(style|script)>.*?</\1>", "", markup, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", without_code)).split())


def opening_of(path):
    """The text of the report's header and its first answer."""
    return text_of(path.read_text().partition("</section>")[0])


def report_opening(*folders, **options):
    return opening_of(api.report(*folders, out=folders[0].parent / "report.html", **options))
