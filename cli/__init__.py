"""The command line: read words, call the runner, print."""
