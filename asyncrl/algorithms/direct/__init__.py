"""The algorithms' own losses, with their gradients worked out in NumPy instead of by autograd.

Each is used only where it applies, and tests hold it equal to the plain one.
"""

from collections.abc import Callable, Iterable


def still_has(agent: object, methods: Iterable[Callable[..., object]]) -> bool:
    """Say whether none of `methods` is overridden, or patched on the class or on `agent`."""
    return all(getattr(getattr(agent, m.__name__), "__func__", None) is m for m in methods)
