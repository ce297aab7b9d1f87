import atexit
import gc


def main() -> None:
    # Collecting among the libraries' objects, above all on exit, took a third of a short command.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)

    from orchestrator.cli.main import run_command

    run_command()


if __name__ == "__main__":
    main()
