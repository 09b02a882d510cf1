# Calls that the portable backend is known to get wrong. docs/checking.md has the format.
