"""Reads and writes YAML as trees of `YamlNode`, which remember the file and line of each value."""
