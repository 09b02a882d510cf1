"""The TOSA builder, and what stands in for the ops and dtypes that TOSA lacks."""
