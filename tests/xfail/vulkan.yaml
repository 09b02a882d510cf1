# Calls that the vulkan backend is known to get wrong. docs/checking.md has the format.
