from hypothesis import given
from hypothesis import strategies as st

from orchestrator.results.search import search
from orchestrator.spec.schema.slo import Slo
from tests.support.runs import point_with


@given(st.integers(1, 64), st.integers(0, 4096), st.integers(0, 5000), st.booleans())
def test_it_finds_the_edge_in_few_points(least, span, capacity, fails_past_it):
    most, points = least + span, []
    while not (found := search(Slo(tpot=50), [least, most], points)).is_finished:
        trying = found.path[-1]
        is_past = trying > capacity
        verdict = "invalid" if is_past and fails_past_it else "valid"
        tpot = 51 if is_past and not fails_past_it else 50
        points.append(point_with(max_concurrency=trying, verdict=verdict, p90_tpot_ms=tpot))
        assert least <= trying <= most
        assert len(points) <= 12
    if capacity < least:
        assert found.highest_met is None
    else:
        assert min(capacity, most) / 1.02 <= found.highest_met <= capacity


@given(st.integers(1, 300), st.integers(1, 300))
def test_at_a_set_rate_it_looks_between_too_low_a_cap_and_too_high_a_one(needed, capacity):
    points = []
    while not (found := search(Slo(tpot=50), [256], points)).is_finished:
        trying = found.path[-1]
        figures = {"sustained": trying >= needed, "p90_tpot_ms": 50 + (trying > capacity)}
        points.append(point_with(max_concurrency=trying, **figures))
        assert len(points) <= 14
    if needed > min(capacity, 256):
        assert found.highest_met is None
    else:
        assert max(needed, min(capacity, 256) / 1.02) <= found.highest_met <= capacity
