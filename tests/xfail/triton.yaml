# Calls that the triton backend is known to get wrong. docs/checking.md has the format.
