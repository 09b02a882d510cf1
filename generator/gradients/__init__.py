"""Derives an op's gradient as registry entries, which are then generated as any others are."""
