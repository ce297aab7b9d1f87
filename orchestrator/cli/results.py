"""Commands that read the folders of runs."""

from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orchestrator.cli import options
from orchestrator.cli.output import out, print_json, say
from orchestrator.diagnostics import InputError


def export(
    folder: Annotated[Path, Argument(help="A run's folder.", show_default=False)],
    to: Annotated[
        Path | None, Option("--out", metavar="DIR", help="Default: export, in the run's folder.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Write a run's points as InferenceX's raw and aggregated JSON, and as CSV."""
    from orchestrator.analysis.export import aggregated_result, as_csv, raw_result
    from orchestrator.store.files import file_name, write_file
    from orchestrator.store.runs import RunFolder, point_name

    run, points = RunFolder(folder).read_run(), RunFolder(folder).read_points()
    if not points:
        raise InputError.of("no-points", f"{folder} has no points", "Finish it with --resume.")
    files = {"points.csv": as_csv(run, points)}
    for point in points:
        name = f"{file_name(run.name)}-{point_name(point)}.json"
        if point["verdict"] == "invalid":
            say(f"{point_name(point)} is invalid, so it is only in the CSV.")
            continue
        files[name] = dumps(raw_result(point)).encode()
        if run.plan:
            files[f"agg_{name}"] = dumps(aggregated_result(point, run.plan), indent=2).encode()
    if not run.plan:
        say(
            "There are no aggregates: orch did not start that server, and does not know its layout."
        )
    paths = [(to or folder / "export") / name for name in files]
    for path, data in zip(paths, files.values(), strict=True):
        write_file(path, data)
    if json:
        print_json({"files": [str(path.absolute()) for path in paths]})
    else:
        out.print("\n".join(map(str, paths)))
