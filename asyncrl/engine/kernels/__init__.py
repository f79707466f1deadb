"""The engine's kernels, in Numba. Only the compiler's own process imports them."""
