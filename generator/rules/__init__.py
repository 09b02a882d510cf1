"""The rule language: lowered once to simple statements, then printed as Python and as C."""
