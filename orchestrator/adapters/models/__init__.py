"""What a model is made of, from its config alone. It knows no engine, and no model by name."""
