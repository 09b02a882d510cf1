"""Reads the bodies of `indexed` and `scan` entries into the loop nests of core/nest.py."""
