"""The agent and the simulator, which run on nodes and import nothing else of orch."""
