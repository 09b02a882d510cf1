"""Runs maps and convolutions as compute shaders on 3D images, four channels to a texel."""
