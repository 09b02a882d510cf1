# Calls that the stablehlo backend is known to get wrong. docs/checking.md has the format.
