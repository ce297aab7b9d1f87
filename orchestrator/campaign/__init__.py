"""Runs campaigns: the commands that launch servers, measure them and take them down again.

Every campaign is the same loop. A strategy proposes trials, the runner launches and measures them,
and the strategy is told the results. Start reading at `strategy.py`, and then `runner.py`.
`suite/` has the strategy of `orch run`, and `tuning/` has the strategy of `orch tune`.

To add a kind of campaign, subclass `Strategy`, and give an instance to a `Runner`.
"""
