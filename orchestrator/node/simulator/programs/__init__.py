"""The programs that `python -m orchestrator.node.simulator NAME ARGV...` can run.

NAME is a module of this package, with a function `main(argv, env)`. To simulate another engine, add
a module with that engine's name. It gets the real engine's command line as `argv`.
"""
