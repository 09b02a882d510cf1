"""Reads `.ops` files and `.pt2` models as graphs."""
