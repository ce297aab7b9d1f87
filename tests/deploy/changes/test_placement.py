"""Which workers and hosts a change keeps, on a cluster in memory."""

import pytest

from orchestrator.progress.events import Diagnosed
from orchestrator.spec.diagnostics import RunError

DEAD, HUNG = {"exit_status": -9}, {"is_healthy": False}


def hosts_of(record):
    return {process.name: process.host for process in record.plan.processes}


def remarks(fake):
    diagnostics = [event.diagnostic for event in fake.events if isinstance(event, Diagnosed)]
    return {diagnostic.code: diagnostic.message for diagnostic in diagnostics}


@pytest.mark.parametrize(
    ("role", "harm", "is_pinned"),
    [("decode", DEAD, False), ("prefill", HUNG, False), ("decode", HUNG, True)],
)
def test_a_role_that_shrinks_keeps_its_healthy_worker_and_its_endpoint(fake, role, harm, is_pinned):
    pins = {f"{role}.hosts": fake.hosts[:2]} if is_pinned else {}
    before = fake.up({f"{role}.workers": 2} | pins)
    vars(fake.running[f"{role}-0"]).update(harm)
    fake.history.clear()
    after = fake.up(pins, keeps_serving=True)
    assert hosts_of(after)[f"{role}-0"] == hosts_of(before)[f"{role}-1"]
    assert after.plan.url == before.plan.url
    assert fake.up(pins, keeps_serving=True) == after
    assert set(fake.history) <= {f"stop {role}-0"}
    assert "interrupts" not in remarks(fake)


def test_a_change_that_stops_the_last_healthy_worker_says_so(fake):
    fake.up({"decode.workers": 2})
    vars(fake.running["decode-0"]).update(DEAD)
    fake.up({"decode.workers": 2, "decode.mtp": 1}, keeps_serving=True)
    assert "will not serve" in remarks(fake)["interrupts"]


def test_an_unreachable_host_is_passed_over(fake):
    fake.unreachable = {fake.hosts[1]}
    assert fake.up().plan.hosts == [fake.hosts[0], fake.hosts[2]]
    assert fake.hosts[1] in remarks(fake)["unreachable-hosts"]


def test_an_unreachable_host_is_an_error_if_too_few_others_remain(fake):
    fake.unreachable = set(fake.hosts[1:])
    with pytest.raises(RunError, match="no route"):
        fake.up()
    assert fake.history == []


def test_a_worker_leaves_an_unreachable_host_only_with_forget(fake):
    fake.up()
    fake.unreachable = {fake.hosts[1]}
    with pytest.raises(RunError, match="add --forget"):
        fake.up()
    fake.history.clear()
    assert hosts_of(fake.up(forget=True))["decode-0"] == fake.hosts[2]
    assert "stop prefill-0" not in fake.history


def test_a_deployment_that_has_lost_all_its_hosts_can_move(fake):
    fake.up()
    fake.unreachable = set(fake.hosts[:2])
    with pytest.raises(RunError, match="add --forget"):
        fake.up()
    assert fake.up(forget=True).plan.hosts == fake.hosts[2:]


def test_a_simulation_with_no_cluster_can_shrink_and_asks_only_the_hosts_that_it_uses(fake):
    fake.hosts = None
    fake.up({"decode.workers": 2})
    with fake.prepared({"decode.workers": 1}) as live:
        assert len(live.record.cluster.hosts) == 3
        assert list(live.observe()) == ["prefill-0", "router", "decode-0"]
