"""What a search says before it begins, and of all that it did not measure."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from orchestrator.campaign.tuning.choice import Chooser
from orchestrator.campaign.tuning.climb import Climb
from orchestrator.campaign.tuning.space import Space, Trial, best_throughput
from orchestrator.spec.schema.values import MAX_CONCURRENCY

NAMED = 4


def intent_of(
    name: str, workload: str, space: Space, budget: float | None, *, is_new: bool = True
) -> str:
    families = space.families
    kinds = f", in {len(families)} combinations of shapes and flags" * (len(families) > 1)
    start, ceiling = min(x.start for x in families), min(x.ceiling for x in families)
    top = "as far as that gains" if ceiling == MAX_CONCURRENCY else f"up to {ceiling}"
    if any(family.ceiling > ceiling for family in families):
        top += " where limits are derived from it"
    first = ", ".join(proposal.candidate.name for proposal in Chooser(space, []).proposals())
    lines = (
        f"Tuning {name} on {workload}",
        f"SLO: {space.slo or 'none, so it looks for the most throughput'}.",
        f"Layouts: {_layouts(space)} on at most {space.gpus} GPUs{kinds}.",
        f"Concurrency: from {min(start, ceiling)}, {top}.",
        *([f"Budget: {timedelta(seconds=round(budget))}."] if budget else []),
        f"First it measures {first}, and then any that it predicts to be better.",
    )
    return "\n  ".join(lines if is_new else lines[:-1])


def account_of(
    space: Space, trials: Sequence[Trial], dropped: Mapping[str, str], ending: str
) -> list[str]:
    """`ending` says why the search stopped, if it was not finished."""
    chooser, measured = Chooser(space, trials), sum(bool(trial.points) for trial in trials)
    said = [f"It measured {measured} of {_layouts(space)} layouts."]
    if ending and (left := chooser.proposals()):
        said.append(f"{ending} --resume goes on with {left[0].candidate.name}.")
    if untried := [each for each in chooser.untried[:NAMED] if each.throughput]:
        named = ", ".join(f"{each.candidate.name} {each.throughput:,.0f}" for each in untried)
        said.append(f"Predicted and not measured, in tokens/s a GPU: {named}.")
    said += [f"{name} was dropped: {why}." for name, why in dropped.items()]
    leader = max(trials, key=lambda trial: best_throughput([trial], space.slo), default=None)
    if leader and Climb(space, leader).is_capped:
        said.append(
            f"{leader.candidate.name} still gained at concurrency "
            f"{leader.candidate.family.ceiling}, the highest that was allowed. "
            f"With a higher --conc{' and --num-prompts' * space.is_count_fixed}, "
            "the answer may differ."
        )
    best = leader and leader.best(space.slo)
    is_too_slow = any(x.is_valid and x.concurrency == 1 for trial in trials for x in trial.loads)
    if is_too_slow and not (best or ending):
        said.append(
            "A lone request misses the SLO, and more workers would not make it faster. "
            "Try other shapes with --vary, or --resume with a looser --slo."
        )
    if best and (found := best.bottleneck) and found.stage in ("client", "router"):
        said.append(f"At the best point {found.headline}, so the workers may have more to give.")
    return said


def _layouts(space: Space) -> int:
    return sum(len(list(space.candidates(family))) for family in space.families)
