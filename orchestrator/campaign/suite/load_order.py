"""Orders deployments so that the fewest workers are started.

Each step starts the workers that the last one lacked. Every worker that starts also stops, so the
starts are half of all changes on a round trip from and to an empty cluster. That is a symmetric
travelling-salesman problem, for which local search is near enough.
"""

from collections.abc import Hashable, Iterable, Sequence

_SEARCH_BUDGET = 200_000  # starting points times pairs, which bounds the time


def best_order(needs: Sequence[frozenset[Hashable]]) -> list[int]:
    """Indexes into `needs`. Equal needs stay together, and ties keep the given order."""
    bits: dict[Hashable, int] = {}
    by_mask: dict[int, list[int]] = {}
    for index, workers in enumerate(needs):
        mask = sum(1 << bits.setdefault(worker, len(bits)) for worker in workers)
        by_mask.setdefault(mask, []).append(index)
    masks = list(by_mask)
    firsts = masks[: max(_SEARCH_BUDGET // len(masks) ** 2, 1)]
    tours = [masks, *(_improved(_nearest_first(masks, first)) for first in firsts)]
    return [index for mask in min(tours, key=_starts) for index in by_mask[mask]]


def _starts(tour: Sequence[int]) -> int:
    return sum((new & ~old).bit_count() for old, new in zip([0, *tour], tour, strict=False))


def _apart(a: int, b: int) -> int:
    return (a ^ b).bit_count()


def _nearest_first(masks: Iterable[int], first: int) -> list[int]:
    tour, rest = [first], [mask for mask in masks if mask != first]
    while rest:
        tour.append(min(rest, key=lambda mask: _apart(mask, tour[-1])))
        rest.remove(tour[-1])
    return tour


def _improved(tour: list[int]) -> list[int]:
    """2-opt: reverses any stretch whose ends then fit their neighbours better."""
    trip, has_improved = [0, *tour, 0], True
    while has_improved:
        has_improved = False
        for start in range(1, len(trip) - 2):
            for end in range(start + 1, len(trip) - 1):
                before, first, last, after = trip[start - 1], trip[start], trip[end], trip[end + 1]
                if _apart(before, last) + _apart(first, after) < _apart(before, first) + _apart(
                    last, after
                ):
                    trip[start : end + 1] = trip[end : start - 1 : -1]
                    has_improved = True
    return trip[1:-1]
