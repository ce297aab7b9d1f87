"""Shows the API's results, as text for a reader and as JSON for a script.

A `print_*` function writes text, and a `*_document` function returns the data that --json prints.
Scripts rely on the keys of that data. A view only draws what it is given, and calls no API.
"""
