"""Measures running servers, and stores the results as points.

A point is one measurement of a server: one workload at one concurrency and request rate, with its
figures and a verdict on whether they can be trusted. A sweep is a series of points.

Start reading at `run_sweep` in sweep.py, which every benchmarking command calls. It uses:

- checks.py and record.py, to refuse a sweep that cannot work and to record what is run
- server.py and attempt.py, for the server being measured and the state of one point
- workloads/, to drive each kind of traffic
- traffic/ and tokenization/, to make the requests, and load/, to send and time them
- observers/, to gather the evidence for the verdict
- figures.py, to compute throughput and latencies

accuracy.py measures accuracy instead of speed.
"""
