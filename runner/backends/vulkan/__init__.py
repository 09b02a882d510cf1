"""The `vulkan` and `vulkan-texture` backends."""
