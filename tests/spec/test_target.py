from collections import Counter

import pytest

from orchestrator.spec.target import Target


@pytest.mark.parametrize("processes", [1, 2, 3, 4])
@pytest.mark.parametrize("streams", [5, 12])
def test_streams_are_spread_evenly_over_the_front_ends_by_any_number_of_processes(
    processes, streams
):
    target, used = Target("a", "model", others=("b", "c")), Counter()
    for number in range(processes):
        urls = target.for_streams(number, processes).urls
        used.update(urls[slot % 3] for slot in range(len(range(number, streams, processes))))
    assert used == Counter("abc"[stream % 3] for stream in range(streams))
