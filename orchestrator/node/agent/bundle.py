"""Makes one file of the agent, which the controller sends over each connection."""

from pathlib import Path

# Each imports only from those before it.
MODULES = (
    "commands", "processes", "inspection", "devices", "weights", "checkpoints", "survey",
    "amd_sensors", "nvidia_sensors", "sensors", "folders", "supervisor", "requests", "protocol",
)  # fmt: skip

_PROGRAM = """
import gc, sys, types
gc.set_threshold(50000)
for name, text in {sources!r}.items():
    if __name__ == "__main__" and name.rpartition(".")[2] not in {few!r}:
        continue
    sys.modules[name] = module = types.ModuleType(name)
    exec(compile(text, name, "exec"), vars(module))
if __name__ == "__main__":
    sys.modules["{package}.supervisor"].main()
else:
    serve = module.serve
"""
# A supervisor starts for each server, and is quicker for compiling no more than these.
_OF_A_SUPERVISOR = ("agent", "commands", "processes", "folders", "supervisor")


def bundle() -> str:
    files = {f"{__package__}.{name}": f"{name}.py" for name in MODULES}
    sources = {
        name: Path(__file__).with_name(file).read_text(encoding="utf-8")
        for name, file in {str(__package__): "__init__.py", **files}.items()
    }
    return _PROGRAM.format(sources=sources, package=__package__, few=_OF_A_SUPERVISOR)
