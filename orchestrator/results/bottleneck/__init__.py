"""Works out which stage limited a point, from the metrics that were sampled while it ran.

Start at `analysis.analyse_series`. It uses the other modules in this order:

- `summary` reduces the samples of each rank, GPU and NIC to a few figures.
- `roles` adds up the ranks of each role, and finds out why that role's requests waited.
- `timings` splits a request's time into stages, and finds the delay that each stage adds.
- `wording` describes the chosen stage, and advises what to change.
- `findings` and `energy` report what else the samples show.
"""
