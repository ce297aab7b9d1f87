"""Works out the value of every flag, variable, limit and config key of a topology."""
