"""The entry point of the `orch` program and of `python -m orchestrator`."""

import atexit
import gc
import sys


def main() -> None:
    # With the default settings, garbage collection takes a third of a short command's time, most
    # of it on exit. With this threshold, `orch plan` ends before the first collection.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)

    try:
        from orchestrator.cli.main import run_command
        from orchestrator.cli.process import guard_streams

        guard_streams()
        run_command()
    except KeyboardInterrupt:  # Typer handles Ctrl-C in the same way, but not while it is imported.
        sys.exit(130)


if __name__ == "__main__":
    main()
