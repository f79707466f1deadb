"""Run a function of tensors from a trace of its operations, without running its Python again.

An update of a small network is a hundred or two of tiny operations, and calling them through torch
takes several times as long as they compute. A trace makes them all in one call: on the CPU as a
program of the engine's kernels, and on a GPU as a CUDA graph. It knows no RL.
"""
