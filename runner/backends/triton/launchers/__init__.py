"""The host side of each family: tile sizes, grids and arguments."""
