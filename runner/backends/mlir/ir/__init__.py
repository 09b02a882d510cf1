"""SSA values, the builder that both dialects extend, and the printer."""
