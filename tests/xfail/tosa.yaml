# Calls that the tosa backend is known to get wrong. docs/checking.md has the format.
