"""Reads the formula of a map, matmul or reduce op, and gives each of its values a type."""
