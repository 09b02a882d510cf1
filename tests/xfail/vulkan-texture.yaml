# Calls that the vulkan-texture backend is known to get wrong. docs/checking.md has the format.
