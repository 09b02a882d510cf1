"""Builds, runs, checks and times the generated kernels."""
