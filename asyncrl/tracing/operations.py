"""Watch torch's operations as a call makes them, and notice those that no trace can repeat."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from asyncrl.tracing.guards import Guards

_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OperationWatcher(TorchDispatchMode):
    """A context that tells `guards` if Python, or a shape, comes to depend on a tensor's values."""

    def __init__(self, guards: Guards) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.guards = guards

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would import its compiler, which takes seconds.

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if _depends_on_values(operation, arguments):
            self.guards.refuse(f"it reads a tensor's values, by {operation.overloadpacket}")
        if self.guards.obstacle:
            return operation(*arguments, **keywords or {})
        return self.run(operation, arguments, keywords or {})

    def run(self, operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make an operation of a call that can be traced so far, and return its result."""
        raise NotImplementedError


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors among an operation's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from tensors_in(member)


def _depends_on_values(operation: Any, arguments: tuple[Any, ...]) -> bool:
    if operation is torch.ops.aten.index.Tensor:  # Only a mask decides how much is taken.
        return any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(arguments[1]))
    return not _DEPENDS_ON_VALUES.isdisjoint(operation.tags)
