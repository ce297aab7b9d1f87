"""Orders deployments so that the fewest workers have to load the model.

Each deployment starts the workers that the one before it lacked. Every worker that starts also
stops, so the starts are half of all the changes on a round trip from an empty cluster and back.
That is a symmetric travelling-salesman problem, for which local search is good enough.

Here a deployment is a bit mask, with one bit for each of its workers.
"""

import itertools
from collections.abc import Hashable, Sequence

# The number of starting points times the number of pairs stays below this, which bounds the time.
_SEARCH_BUDGET = 200_000


def best_order(deployments: Sequence[frozenset[Hashable]]) -> list[int]:
    """Return the indexes of the deployments, in an order that starts few workers.

    Each deployment is the set of its workers. Equal deployments stay together, and the given order
    is kept unless another is better.
    """
    bits: dict[Hashable, int] = {}
    indexes_by_mask: dict[int, list[int]] = {}
    for index, workers in enumerate(deployments):
        mask = sum(1 << bits.setdefault(worker, len(bits)) for worker in workers)
        indexes_by_mask.setdefault(mask, []).append(index)
    masks = list(indexes_by_mask)
    firsts = masks[: max(_SEARCH_BUDGET // len(masks) ** 2, 1)]
    orders = [masks, *(_improve(_greedy_order(masks, first)) for first in firsts)]
    return [index for mask in min(orders, key=_count_starts) for index in indexes_by_mask[mask]]


def _count_starts(order: Sequence[int]) -> int:
    return sum((new & ~old).bit_count() for old, new in itertools.pairwise([0, *order]))


def _distance(one: int, other: int) -> int:
    """Count the workers that start or stop between two deployments, each a bit mask of workers."""
    return (one ^ other).bit_count()


def _greedy_order(masks: Sequence[int], first: int) -> list[int]:
    """Order deployments (bit masks of workers) from `first`, always taking the most alike next."""
    order = [first]
    rest = [mask for mask in masks if mask != first]
    while rest:
        nearest = min(rest, key=lambda mask: _distance(mask, order[-1]))
        order.append(nearest)
        rest.remove(nearest)
    return order


def _improve(order: Sequence[int]) -> list[int]:
    """Reorder deployments (bit masks of workers) by 2-opt, so that fewer workers start or stop."""
    trip = [0, *order, 0]
    has_improved = True
    while has_improved:
        has_improved = False
        for start, end in itertools.combinations(range(1, len(trip) - 1), 2):
            before, first, last, after = trip[start - 1], trip[start], trip[end], trip[end + 1]
            as_it_is = _distance(before, first) + _distance(last, after)
            if _distance(before, last) + _distance(first, after) < as_it_is:
                trip[start : end + 1] = reversed(trip[start : end + 1])
                has_improved = True
    return trip[1:-1]
