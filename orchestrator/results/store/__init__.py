"""What orch keeps on disk: deployments, and the results of runs."""
