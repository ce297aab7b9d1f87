"""orch: compile, launch and benchmark disaggregated LLM serving."""
