"""Ops as ExecuTorch kernels."""
