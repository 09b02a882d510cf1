"""Reads `compose`: an op as steps of other ops. They are lowered beside the rules, so that they
can use the rules' values, and are printed as both Python and C."""
