"""Measures `opforge.check` on faulty kernels, their correct twins, and decompositions."""
