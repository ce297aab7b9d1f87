"""The two programs of orch's that run on the nodes. They import nothing else of orch.

- agent/ starts, watches and stops the servers on a node, and answers the controller's questions.
- simulator/ takes the place of an engine under --sim.
"""
