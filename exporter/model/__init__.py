"""A whole model as a C library."""
