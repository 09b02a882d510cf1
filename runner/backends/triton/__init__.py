"""The `triton` backend. An export to PyTorch copies the modules that its kernels import."""
