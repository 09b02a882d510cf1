"""Deciding whether a backend is right: drawn calls, and their comparison with a judge."""
