"""The `cpu` and `portable` backends."""
