"""Whether a result is ok, wrong or inconclusive."""
