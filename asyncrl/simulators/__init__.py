"""Training from simulators that call in, with `serve`'s protocol. See docs/simulators.md.

`role` is the actor that answers them. Each episode goes through `episodes` to `training`, which
makes unrolls of it, or to a `trials` that plays it with fixed weights. `control` is the main
process's end of that role.
"""
