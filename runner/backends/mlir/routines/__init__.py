"""The lowerings of `own` ops. Each takes the step, then the routine's arguments, and writes."""
