"""Hand-written Triton: what generated kernels call, and the kernels that all ops share."""
