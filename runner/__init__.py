"""Runs ops and graphs: references, frontends, passes and backends."""
