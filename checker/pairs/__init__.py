"""A kernel against a reference function, on calls that are varied from examples."""
