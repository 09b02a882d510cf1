"""Ops and programs as shaders with a manifest."""
