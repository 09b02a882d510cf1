# Calls that the cpu backend is known to get wrong. docs/checking.md has the format.
