"""Many cases at once: workers, counts and expected failures."""
