"""Inference engines, which run a whole model once it is converted to their format."""
