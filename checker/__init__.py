"""Checks and times kernels, ours and other people's."""
