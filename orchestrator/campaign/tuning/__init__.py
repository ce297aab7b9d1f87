"""`orch tune`: the search for the layout that has the most throughput per GPU within an SLO.

Start reading at `space.py` for the terms, and at `strategy.py` for the search. `choice.py` chooses
the next layout, from the model in `capacity.py` and `prediction.py`, and `concurrency.py` chooses
the next point of a layout. Only `run.py` and `outcome.py` touch the cluster or the results folder.
"""
