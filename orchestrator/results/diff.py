"""What differs between two plans."""

from collections.abc import Iterator

from orchestrator.spec.plan import Plan
from orchestrator.spec.plan.identity import Difference, Facts, differences, launch_differences


def diff_plans(a: Plan, b: Plan) -> list[Difference]:
    """The differences in what is launched, and then those in how it is swept."""
    return [*launch_differences(a, b), *differences(_sweep_facts(a), _sweep_facts(b))]


def _sweep_facts(plan: Plan) -> Facts:
    leaves = _leaves("", plan.sweep.model_dump())
    return {"sweep": {name: str(value) for name, value in leaves if value is not None}}


def _leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list) and any(isinstance(each, dict) for each in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves(f"{name}.{key}".lstrip("."), child)
    elif isinstance(value, float) and value.is_integer():  # 300 is read back as 300.0
        yield name, int(value)
    else:
        yield name, None if value == [] else value
