"""What a queued job or a resumable run stores of the user's files."""

import json

from orchestrator.spec.yaml.reader import read_text
from orchestrator.spec.yaml.serialization import NodeSerializer, deserialize_node


def test_a_credential_is_not_stored_where_another_file_repeats_it_unnamed(monkeypatch):
    repeating = read_text("setup: ./login Hunter2x-9", "topology.yaml")
    naming = read_text("env: {REDIS_PASSWORD: Hunter2x-9}", "cluster.yaml")
    serializer = NodeSerializer([repeating, naming])
    stored = json.dumps([serializer.serialize(node) for node in (repeating, naming)])
    assert "Hunter2x-9" not in stored

    for name, value in serializer.env.items():
        monkeypatch.setenv(name, value)
    assert list(map(deserialize_node, json.loads(stored))) == [repeating, naming]
