"""Reads plans and results, and says what they mean."""
