"""Reads a registry file: its YAML, its keys and its signatures, each with its position."""
