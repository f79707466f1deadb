"""The algorithms' own losses, with their gradients worked out in NumPy instead of by autograd.

Each is used only where it applies, and tests hold it equal to the plain one.
"""
