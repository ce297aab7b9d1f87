"""Plans as shell text. This is the one place where a word is quoted for a script."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from orchestrator.assets import TEMPLATES
from orchestrator.config.cluster import Cluster
from orchestrator.containers import RUNTIMES
from orchestrator.plan import Plan
from orchestrator.store.files import write_file


def command_text(argv: Sequence[str], *, abbreviate: bool = False) -> str:
    """One flag to a line. `abbreviate` writes 1 2 ... 512 as $(seq 1 512)."""
    lines: list[list[str]] = [[]]
    for word in argv:
        if word.startswith("--"):
            lines.append([])
        lines[-1].append(word)

    def joined(words: list[str]) -> str:
        if abbreviate and len(words) > 9 and words[1:] == list(map(str, range(1, len(words)))):
            return f"{shlex.quote(words[0])} $(seq 1 {len(words) - 1})"
        return shlex.join(words)

    return " \\\n  ".join(map(joined, lines))


def emit_scripts(plan: Plan, cluster: Cluster, folder: Path) -> list[Path]:
    templates = Environment(
        loader=FileSystemLoader(TEMPLATES),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"quote": shlex.quote, "command": command_text}
    template, paths = templates.get_template("process.sh.j2"), []
    for process in plan.processes:
        launch = RUNTIMES[plan.container](process, plan, cluster, "script")
        path = folder / f"{process.name}.sh"
        write_file(path, template.render(plan=plan, process=process, launch=launch).encode())
        path.chmod(0o700)
        paths.append(path)
    return paths
