"""Dynamo's mocker: a worker with a real scheduler and queues, which needs no GPU or weights."""
