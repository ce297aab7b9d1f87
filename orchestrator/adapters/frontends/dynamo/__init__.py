"""NVIDIA Dynamo: a front end that also runs each engine inside a worker module of its own."""
