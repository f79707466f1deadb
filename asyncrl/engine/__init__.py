"""The CPU engine: fused kernels for dense and recurrent layers and for Adam. It knows no RL.

`kernels/` is their source, which Numba compiles once for each kind of CPU. `library` loads the
machine code, and `dense`, `recurrent` and `adam` call it on torch tensors.
"""
