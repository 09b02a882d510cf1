"""Schedules a loop nest for the CPU, and prints it for templates/c/indexed.c.j2."""
