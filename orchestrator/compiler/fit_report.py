"""The answer to `orch fit` for one topology. It is given even if a layout cannot work."""

from dataclasses import dataclass, replace

from orchestrator.compiler.draft import draft_plan
from orchestrator.compiler.fit.advice import nearest_layouts
from orchestrator.compiler.fit.assessment import assess
from orchestrator.compiler.fit.faults import faults_of
from orchestrator.compiler.rules import check_rules
from orchestrator.compiler.rules.model import CODES
from orchestrator.spec.diagnostics import Diagnostic, InputError
from orchestrator.spec.loading.checkpoint import MODEL_CONFIG
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Group
from orchestrator.spec.plan.fit import Fit
from orchestrator.spec.plan.rules import Draft

# These rules know nothing of the model, and yet they bear on the figures.
_RELATED = {"request-too-long", "memory-fraction-cut", "unknown-flag", "layout-changed"}


@dataclass(frozen=True)
class GroupFit:
    entry: str | None  # its name in a suite
    role: str
    workers: int
    parallel: str
    dp_ranks: int  # of each worker
    concurrency: int | None  # the sweep's highest
    model: str
    source: str | None  # of the model's config
    architecture: str | None
    engine: str
    gpu: str | None
    fit: Fit | None  # None if the model is not known
    can_work: bool | None
    alternatives: list[str]  # Where this layout cannot work, these can.


def fit_report(
    topology: LayeredTopology, cluster: ClusterFile, entry: str | None
) -> tuple[list[GroupFit], list[Diagnostic]]:
    cluster = cluster.on([])  # How many hosts there are does not matter here.
    draft = Draft(plan := draft_plan(topology, cluster), topology, cluster)
    if plan.is_mock:
        message, remedy = "runs no model, so there is nothing to fit", "Name a real engine."
        raise InputError.of("no-model", message, remedy, topology.node.origin("engine"))
    found = assess(draft)

    def described(group: Group) -> GroupFit:
        sized = found.groups.get(group.role)
        faults, model = (faults_of(sized), sized.sizer.model) if sized else ([], None)
        others = nearest_layouts(draft, group.role) if faults else []
        return GroupFit(
            entry=entry,
            role=group.role,
            workers=group.workers,
            parallel=group.parallel,
            dp_ranks=sized.sizer.effective.dp if sized else group.shape.dp,
            concurrency=max(plan.sweep.concurrency, default=None),
            model=plan.model.name,
            source=_source(topology),
            architecture=f"{model.family.model_type} with {model.layers} layers" if model else None,
            engine=f"{plan.engine} {plan.engine_version}",
            gpu=found.gpu or None,
            fit=sized.fit if sized else None,
            can_work=all(fault.level != "error" for fault in faults) if sized else None,
            alternatives=[each.as_yaml for each in others],
        )

    judged = [x for x in check_rules(draft) if x.level == "error" or x.code in CODES | _RELATED]
    if found.failure or not topology.checkpoint:  # Then the question has no answer.
        judged = [replace(x, level="error") if x.code == "model-unchecked" else x for x in judged]
    return list(map(described, plan.groups)), list(dict.fromkeys([*plan.diagnostics, *judged]))


def _source(topology: LayeredTopology) -> str | None:
    if not (checkpoint := topology.checkpoint):
        return None
    is_stated = checkpoint.source == MODEL_CONFIG
    return (
        topology.node.origin(MODEL_CONFIG, "architectures").file if is_stated else checkpoint.source
    )
