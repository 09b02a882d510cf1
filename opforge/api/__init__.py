"""Whatever a command can do, as functions that return data."""
