"""The tools for drawing that all commands share: wrapped text, tables and live progress."""
