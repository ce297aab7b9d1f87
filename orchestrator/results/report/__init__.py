"""The HTML report: one file that needs no network, and that opens with the reader's answer.

`page.py` chooses what the page holds. `answers/` words its first screen, and the other
modules build its charts. The markup, style and script are in `templates/report/`.
"""
