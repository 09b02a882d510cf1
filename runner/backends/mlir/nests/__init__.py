"""The loop nests of the `indexed` and `scan` families, as ops on whole values."""
