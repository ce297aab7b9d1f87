"""What the load generator would send for a batch."""

import itertools
import json

from orchestrator.bench.load.client import Client


def bodies(batch):
    client = Client(batch, {})
    sent = (b"".join(client._request_parts(0, request)) for request in batch.requests)
    return [json.loads(each.partition(b"\r\n\r\n")[2]) for each in sent]


def shared_length(one, other):
    pairs = zip(one, other, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
