"""Points and run folders with made-up figures."""

from dataclasses import replace

import msgspec

from orchestrator.results import Point, RunRecord
from orchestrator.results.schema.point import LATENCIES, METHOD_VERSION, THROUGHPUTS
from orchestrator.results.store.files import write_document
from orchestrator.results.store.run_folder import RunFolder
from tests.support.plans import plan_of

PLAIN = {
    "max_concurrency": 32,
    "repeat": 1,
    "isl": 64,
    "osl": 8,
    "num_prompts": 320,
    "completed": 320,
    "method": METHOD_VERSION,
    "simulated": False,
    "verdict": "valid",
    "reasons": [],
    "notes": [],
    "gpus": {},
}


CHANGED = "env.SOME_SETTING=1"  # With it, a run is of another topology than a plain one.


def around(**means):
    """Three repeats that lie within 0.5% of these figures."""
    return [{key: mean * scale for key, mean in means.items()} for scale in (0.995, 1, 1.005)]


def point_with(**keys):
    return msgspec.convert(PLAIN | keys, Point)


def write_run(path, points, *overrides, name="run", simulated=True):
    """Each point is what differs from a plain one. Equal concurrencies become repeats."""
    plan = replace(plan_of(*overrides, topology="dsr1-fp4-disagg-tp8"), name=name)
    sweep, seen = plan.sweep, []
    RunFolder(path).write_run(RunRecord(name, plan.url, plan.served_as, simulated, sweep, plan))
    for own in points:
        seen.append(concurrency := own.get("max_concurrency", 32))
        keys = {
            "repeat": seen.count(concurrency),
            "isl": sweep.isl,
            "osl": sweep.osl,
            "simulated": simulated,
            "gpus": {group.role: group.workers * group.gpus for group in plan.groups},
        }
        file = f"{point_with(**keys, max_concurrency=concurrency).name}.json"
        figures = dict.fromkeys((*THROUGHPUTS, *LATENCIES), 100.0)
        write_document(path / "points" / file, PLAIN | figures | keys | own)
    return path
