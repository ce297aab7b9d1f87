"""What `orch tune` tells the user: first what it will try, and at the end what it left out."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from orchestrator.campaign.tuning.choice import LayoutChooser
from orchestrator.campaign.tuning.concurrency import ConcurrencySearch
from orchestrator.campaign.tuning.space import Layout, LayoutResult, SearchSpace, leader_of
from orchestrator.campaign.tuning.topologies import TunableSuite
from orchestrator.spec.schema.values import MAX_CONCURRENCY

NAMED_PREDICTIONS = 4


def describe_search(tunable: TunableSuite, budget: float | None, *, is_new: bool = True) -> str:
    """Return the lines that announce a search. A new search also names its first layouts."""
    space = tunable.space
    layouts = f"{_count_layouts(space)} on at most {space.max_gpus} GPUs"
    if len(space.shapes) > 1:
        layouts += f", in {len(space.shapes)} combinations of worker shapes and flags"
    lines = [
        f"Tuning {tunable.suite.name} on {tunable.sweep.description}",
        f"SLO: {space.slo or 'none, so the highest throughput per GPU wins'}.",
        f"Layouts: {layouts}.{_explain_names(space)}",
        f"Concurrency: {_describe_concurrencies(space)}.",
    ]
    if budget:
        lines.append(f"Budget: {timedelta(seconds=round(budget))}.")
    if is_new:
        first = ", ".join(proposal.layout.name for proposal in LayoutChooser(space, []).proposals())
        lines.append(
            f"The search measures {first} first, and then any layout that it predicts to be better."
        )
    return "\n  ".join(lines)


def _explain_names(space: SearchSpace) -> str:
    is_disaggregated = any(len(shape.workers) > 1 for shape in space.shapes)
    return " 2P1D means 2 prefill workers and 1 decode worker." if is_disaggregated else ""


def _describe_concurrencies(space: SearchSpace) -> str:
    start = min(shape.start_concurrency for shape in space.shapes)
    cap = min(shape.max_concurrency for shape in space.shapes)
    how_far = "rising while the throughput rises" if cap == MAX_CONCURRENCY else f"up to {cap}"
    if any(shape.max_concurrency > cap for shape in space.shapes):
        how_far += " for layouts whose engine limits were sized for that, and higher for the others"
    return f"from {min(start, cap)}, {how_far}"


def _count_layouts(space: SearchSpace) -> int:
    return sum(len(list(space.layouts(shape))) for shape in space.shapes)


def account_of(
    space: SearchSpace, results: Sequence[LayoutResult], dropped: Mapping[str, str], cut_short: str
) -> list[str]:
    """Return the closing report of `orch tune`: what it measured, and what may change the winner.

    `dropped` says, by name, why each topology that cannot work was left out. `cut_short` is a
    sentence on why the search stopped early, or "" if it finished.
    """
    chooser = LayoutChooser(space, results)
    measured = sum(bool(result.points) for result in results)
    account = [f"The search measured {measured} of the {_count_layouts(space)} possible layouts."]
    if cut_short and (proposals := chooser.proposals()):
        account.append(
            f"{cut_short} With --resume, the search continues with {proposals[0].layout.name}."
        )
    predicted = [
        f"{prediction.throughput:,.0f} for {prediction.layout.name}"
        for prediction in chooser.untried[:NAMED_PREDICTIONS]
        if prediction.throughput
    ]
    if predicted:
        account.append(
            "For the best layouts that were not measured, the predicted tokens/s per GPU are "
            f"{', '.join(predicted)}."
        )
    account += [f"{name} cannot run, and was left out: {why}." for name, why in dropped.items()]

    levels = [level for result in results for level in result.levels]
    if leader := leader_of(results, space.slo):
        account += _caveats_on(leader, space)
    elif not cut_short and any(level.is_valid and level.concurrency == 1 for level in levels):
        account.append(
            "Even a single request misses the SLO, and more workers would not make it faster. "
            "Try other worker shapes with --vary, or --resume with a looser --slo."
        )
    return account


def _caveats_on(leader: LayoutResult, space: SearchSpace) -> Iterator[str]:
    """Yield a sentence for each limit, other than its workers, on a search winner's throughput.

    The limits are the highest allowed concurrency, and a bottleneck in the client or the router.
    """
    if ConcurrencySearch(space, leader).is_capped:
        options = "--conc and --num-prompts" if space.has_fixed_request_count else "--conc"
        yield (
            f"The throughput of {leader.layout.name} was still rising at concurrency "
            f"{leader.layout.shape.max_concurrency}, the highest that was allowed. With a higher "
            f"{options}, the answer may differ."
        )
    best = leader.best(space.slo)
    if best and best.bottleneck and best.bottleneck.stage in ("client", "router"):
        yield (
            f"At the best point, {best.bottleneck.headline}, so the workers may be able to do more."
        )


def missing_trials(
    space: SearchSpace,
    free_gpus: float,
    results: Sequence[LayoutResult],
    failed_by_cluster: Collection[Layout],
) -> dict[str, str]:
    """Return why each layout that could change the answer was not measured, by the layout's name.

    `space` is what the user asked to search, and `free_gpus` counts the GPUs of the hosts that were
    free. `failed_by_cluster` are the layouts that met a fault such as an unreachable host. A layout
    that cannot run at all, such as one that runs out of memory, is not missing: it has lost.
    """
    working_shapes = {result.layout.shape for result in results if result.has_valid_level}
    unlucky = {
        result.layout: result.setbacks[-1].why
        for result in results
        if result.has_failed
        and (result.layout in failed_by_cluster or result.layout.shape in working_shapes)
    }
    # Ask what the search would try next if the unlucky layouts had not failed.
    without_bad_luck = []
    for result in results:
        if result.layout not in unlucky:
            without_bad_luck.append(result)
        elif result.has_valid_level:
            invalid_points = [setback for setback in result.setbacks if setback.concurrency]
            without_bad_luck.append(replace(result, setbacks=invalid_points))

    missing = {}
    for proposal in LayoutChooser(space, without_bad_luck).proposals():
        layout = proposal.layout
        same_shape = [other for other in unlucky if other.shape == layout.shape]
        if layout in unlucky:
            missing[layout.name] = unlucky[layout]
        elif layout.reserved_gpus > free_gpus:
            missing[layout.name] = "too few hosts were free and reachable"
        elif same_shape:
            missing[same_shape[0].name] = unlucky[same_shape[0]]
    return missing
