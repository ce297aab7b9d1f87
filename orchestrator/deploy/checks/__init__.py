"""Checks that started servers really work: their answers, KV transfer and KV capacity."""
