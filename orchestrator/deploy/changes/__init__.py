"""Changes a running deployment to a new plan, and restarts as little as possible."""
