"""Recognises secrets, and keeps them out of what orch shows and stores."""
