"""Finds and reads a tokenizer, with which prompts of exact lengths are made."""
