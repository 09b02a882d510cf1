"""The short language for a call's arguments, such as `f16:3x4 dim=1`."""
