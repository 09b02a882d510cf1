"""Ops as a PyTorch package."""
