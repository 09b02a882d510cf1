"""Every op of the catalogue, in each dtype, size and layout, through each interface."""
