"""Test cases: calls generated from a registry entry, and calls in files."""
