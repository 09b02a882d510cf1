"""The types that every floor shares: errors, dtypes, formulas, ops and graphs."""
