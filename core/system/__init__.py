"""Plumbing: files, the cache, processes and settings."""
