"""Watch torch's operations as a call makes them, and notice those that no trace can repeat."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from asyncrl.engine.runner import is_in_memory
from asyncrl.tracing.guards import Guards

_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READ_VALUES = {"tensor_split", "ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence"}
_READ_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}


class OperationWatcher(TorchDispatchMode):
    """Passes each operation to `run`, for as long as the call can be traced."""

    def __init__(self, guards: Guards) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.guards = guards
        self._functions = _FunctionWatcher(guards)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch this thread's operations and its Python, within the block."""
        with self, self._functions, self.guards.watching():
            yield

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would import its compiler, which takes seconds.

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        name = operation.overloadpacket.__name__
        if _depends_on_values(operation, arguments):
            self.guards.refuse(f"it reads a tensor's values, by {name}")
        elif name == "lift_fresh" and not self._functions.is_in_function:
            self.guards.refuse("it makes a tensor by its class, or from an array")
        elif keywords.get("generator") is not None:
            self.guards.refuse("it has a generator of its own")
        elif "zerotensor" in name or not all(map(is_in_memory, tensors_in(arguments))):
            self.guards.refuse(f"it has a special kind of tensor, in {name}")
        if self.guards.obstacle:
            return operation(*arguments, **keywords)
        return self.run(operation, arguments, keywords)

    @abstractmethod
    def run(self, operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make an operation, and return its result."""


class _FunctionWatcher(TorchFunctionMode):
    """Notices those of torch's functions that read a tensor's values by no operation."""

    def __init__(self, guards: Guards) -> None:
        super().__init__()
        self._guards = guards
        self.is_in_function = False

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        name = getattr(function, "__name__", "")
        lists = [x for x in (*arguments, *keywords.values()) if isinstance(x, list | tuple)]
        if name in _READ_VALUES or (name in _READ_LISTS and list(tensors_in(lists))):
            self._guards.refuse(f"it reads a tensor's values, by {name}")
        self.is_in_function = True
        try:
            return function(*arguments, **keywords)
        finally:
            self.is_in_function = False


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
