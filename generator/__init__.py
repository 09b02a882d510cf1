"""From a registry to source files. Nothing here runs a kernel."""
