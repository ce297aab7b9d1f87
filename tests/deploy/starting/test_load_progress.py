import pytest

from orchestrator.deploy.starting.load_progress import LoadProgress, ResourceUse

MIB = 1 << 20


@pytest.mark.parametrize(
    ("at", "line", "advances", "stirs"),
    [
        (lambda s: ResourceUse(0, 0, s * 50 * MIB, [], []), "", True, True),
        (lambda s: ResourceUse(0, s * 50 * MIB, 0, [], []), "", True, True),
        (lambda s: ResourceUse(0, 0, 0, [8000 + s], []), "", True, True),
        (lambda s: ResourceUse(s, 0, 0, [], []), "", False, True),
        (lambda s: ResourceUse(0, 0, 0, [], []), "waiting for a peer, {} s", False, True),
        (lambda s: None, "", False, True),
        (
            lambda s: ResourceUse(s / 50, s % 2 * 50 * MIB, s * 9000, [], []),
            '{} "GET /h',
            False,
            False,
        ),
    ],
    ids=["reads", "maps", "binds", "spins", "logs", "cannot be seen", "only answers probes"],
)
def test_what_counts_as_progress_and_what_only_as_life(at, line, advances, stirs):
    progress = LoadProgress(0, 0)
    for second in range(1, 101):
        progress.note(second, at(second), "loading", ["begun", line.format(second)])
    assert (progress.advanced_at == 100, progress.alive_at == 100) == (advances, stirs)
