"""The `orch` command line, which acts only by calling `orchestrator.api`.

`main` lists the commands and turns errors into exit codes. A function in `commands` parses its
options, calls the API, and passes the result to a function in `views`, which prints it as text or
as JSON. The views draw with the tools in `terminal`.
"""
