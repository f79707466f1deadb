"""Tell a torch module that is as it was written from one that a user has changed."""

from torch import nn


def is_unchanged(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Say whether `module` is exactly a `kind`, with that class's own `forward`, and no hooks."""
    if type(module) is not kind or "forward" in vars(module):
        return False
    is_patched = kind.forward.__module__ != kind.__module__
    hooks = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return not (is_patched or any(hooks))
