"""Passes over a graph, for any backend."""
