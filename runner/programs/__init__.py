"""Programs: straight-line series of op calls, with every shape known."""
