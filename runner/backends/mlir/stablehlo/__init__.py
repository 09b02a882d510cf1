"""The StableHLO builder."""
