"""Runs a whole program on `cpu`: planned once, then replayed from C."""
