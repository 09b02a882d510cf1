"""Ops as a C library."""
