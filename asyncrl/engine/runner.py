"""Run kernels on a few threads, which sleep while they wait."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from asyncrl.engine.helpers import Helper, Sharing
from asyncrl.engine.layout import PADDING
from asyncrl.engine.library import Kernel, Library, load_library
from asyncrl.engine.target import Target, this_cpu

_WORTH_A_THREAD = 4_000_000  # Multiplications in float32: about 0.1 ms, or a few times a wake-up.

Observer = Callable[[Kernel, bytes, list[Tensor], Sharing | None], None]
"""Hears of a launch: its kernel and arguments, and the scratch and any sharing that they use."""


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.scratch: dict[tuple[int, int], Tensor] = {}
        self.observer: Observer | None = None
        self.helpers: list[Helper] = []


_of_thread = _OfThread()


@dataclass(frozen=True)
class Engine:
    """The kernels, and how they are to be run. They are compiled or loaded at their first use."""

    threads: int = 1
    """The most among which a batch's rows are split. The result depends on it by rounding."""
    bfloat16: bool = True
    """Whether wide layers multiply in bfloat16, if the CPU is faster so."""
    target: Target = field(default_factory=this_cpu)

    @cached_property
    def library(self) -> Library:
        return load_library(self.target)

    @property
    def uses_bfloat16(self) -> bool:
        return self.bfloat16 and self.target.bfloat16 != "none"

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self.threads, self.bfloat16, self.target)  # A library can't be copied.

    def __str__(self) -> str:
        products = (
            f"bfloat16 by {self.target.bfloat16.upper()}" if self.uses_bfloat16 else "float32"
        )
        threads = f"up to {self.threads} threads" if self.threads > 1 else "1 thread"
        return f"kernels for {self.target.cpu}, {products}, {threads}"

    def split(self, rows: int, work: int) -> list[tuple[int, int]]:
        """Divide `rows`, which take `work` multiplications in all, into a range for each thread."""
        count = min(self.threads, rows, work // _WORTH_A_THREAD)
        if count <= 1:
            return [(0, rows)]
        return list(pairwise(rows * number // count for number in range(count + 1)))


def launch(kernel: Kernel, parts: Sequence[bytes]) -> None:
    """Call `kernel` with each of the packed `parts`, side by side.

    A part that no helper has begun is done by the caller, so busy cores cost little.
    """
    arguments = parts[0]
    sharing = None
    if len(parts) > 1:
        helpers = _of_thread.helpers
        helpers += [Helper(kernel.library) for _ in range(len(helpers), len(parts) - 1)]
        sharing = Sharing(kernel, parts, helpers[: len(parts) - 1])
        kernel, arguments = kernel.library.share_call, sharing.arguments
    if _of_thread.observer:
        _of_thread.observer(kernel, arguments, list(_of_thread.scratch.values()), sharing)
    kernel.call(arguments)


@contextmanager
def observing_launches(observer: Observer) -> Iterator[None]:
    """Tell `observer` of each kernel that this thread launches."""
    _of_thread.observer = observer
    try:
        yield
    finally:
        _of_thread.observer = None


def scratch(size: int, part: int = 0) -> int:
    """Return the address of `size` floats, for one part of this thread's next launch."""
    key = part, 1 << size.bit_length()
    if key not in _of_thread.scratch:
        _of_thread.scratch[key] = torch.empty(key[1], dtype=torch.float32, device="cpu")
    return _of_thread.scratch[key].data_ptr()


def padded(count: int) -> int:
    """Return how long a side of `count` may be once its matrix is packed."""
    return -(-count // PADDING) * PADDING


def are_suitable(*tensors: Tensor) -> bool:
    """Say whether kernels can take these: ordinary float32 tensors, outside any transformation."""
    is_transformed = (
        torch._C._are_functorch_transforms_active()
        or torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch.is_autocast_enabled("cpu")
    )
    return not is_transformed and all(
        x.dtype is torch.float32 and x.is_cpu and x.numel() and is_in_memory(x) for x in tensors
    )


def is_in_memory(tensor: Tensor) -> bool:
    """Say whether a tensor's values are those at its address. Autograd makes some that aren't."""
    is_strided = tensor.layout is torch.strided and torch._C._has_storage(tensor)
    return is_strided and not (tensor._is_zerotensor() or tensor.is_neg())


def needs_autograd(gradient: Tensor) -> bool:
    """Say whether a node's backward pass must be `gradients_by_autograd`, and not a kernel."""
    return torch.is_grad_enabled() or not is_in_memory(gradient)


def gradients_by_autograd(
    plain: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor
) -> list[Tensor | None]:
    """Return what a node's backward pass would, given its forward pass in plain torch."""
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or a weight that also made the input would be counted twice.
        aliases = [x.view_as(x) for x in inputs]
        output = plain(*aliases)
    wanted = [x for x in aliases if x.requires_grad]
    found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=is_differentiated))
    return [next(found) if x.requires_grad else None for x in aliases]
