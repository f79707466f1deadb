"""A list of calls of the engine's kernels, with any steps in Python between them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from asyncrl.engine.helpers import Sharing
from asyncrl.engine.layout import BOOL, FLOAT32, INT64, LoopCall, Op, Operand, ProductCall
from asyncrl.engine.library import Kernel, Library, address_of, pack_arguments
from asyncrl.engine.runner import launch, padded, scratch

_DTYPES = {torch.float32: FLOAT32, torch.bool: BOOL, torch.int64: INT64}
_LOOPS = 3
_OPERANDS = 4
_LONG_ENOUGH = 16  # For an inner loop.

Value = Tensor | float


class Unsupported(Exception):
    """No kernel takes these operands."""


class Program:
    """Runs kernels on tensors, and remembers the calls, to make them again on the same memory.

    Calls that follow each other are made in one, during which the GIL is released.
    """

    def __init__(self, library: Library) -> None:
        self._library = library
        self._steps: list[Callable[[], Any]] = []
        self._pending: list[tuple[Kernel, bytes]] = []
        self._storages: dict[int, Any] = {}
        self._arguments: list[bytes] = []
        self._sharings: list[Sharing] = []
        self._has_bad_index = torch.zeros((), dtype=torch.bool, device="cpu")
        self._bad_index_view = self._has_bad_index.numpy()  # It is read sooner than the tensor.

    def run(self) -> None:
        """Make all the calls again."""
        self._join_pending()
        for step in self._steps:
            step()
        if self._bad_index_view:
            self._has_bad_index.zero_()
            raise IndexError(
                "an index is out of range in a traced update. Set learner.trace=false to see where."
            )

    def keep(self, tensor: Tensor) -> int:
        """Keep a tensor's memory for as long as the program, and return how many bytes are new."""
        storage = tensor.untyped_storage()
        is_new = storage.data_ptr() not in self._storages
        self._storages[storage.data_ptr()] = storage
        return storage.nbytes() if is_new else 0

    def note_launch(
        self, kernel: Kernel, arguments: bytes, buffers: list[Tensor], sharing: Sharing | None
    ) -> None:
        """Add a launch that is being made. See `observing_launches`."""
        for buffer in buffers:
            self.keep(buffer)
        if sharing:
            self._sharings.append(sharing)
        self._pending.append((kernel, arguments))

    def add_step(self, step: Callable[[], Any]) -> None:
        """Add a step in Python, which is not run now."""
        self._join_pending()
        self._steps.append(step)

    def apply(self, op: Op, *inputs: Value, out: Tensor | None = None) -> Tensor:
        """Do an `Op` entry by entry, with broadcasting, into `out` or a new tensor of float32."""
        tensors = [_as_input(x) for x in inputs]
        if out is None:
            out = torch.empty(torch.broadcast_tensors(*tensors)[0].shape, dtype=torch.float32)
        if out.dtype is torch.int64 and op is not Op.COPY:
            raise Unsupported
        self._loop(op, [out, *(x.expand(out.shape) for x in tensors)])
        return out

    def reduce(
        self, op: Op, x: Tensor, axes: Sequence[int] | None, out: Tensor | None = None
    ) -> Tensor:
        """Do an `Op` over some axes, or over all if none are given. A new result keeps them."""
        x = _as_input(x)
        reduced = {axis % max(x.ndim, 1) for axis in axes or range(x.ndim)}
        shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
        loops = _merge([(x.shape[a], (x.stride(a),)) for a in range(x.ndim) if a in reduced])
        if len(loops) > 1 or not x.numel():
            raise Unsupported
        size, (stride,) = loops[0] if loops else (1, (0,))
        if out is None:
            out = torch.empty(shape, dtype=torch.float32)
        self._loop(op, [out.view(shape), x.as_strided(shape, x.stride())], size, stride)
        return out

    def index(self, op: Op, out: Tensor, x: Tensor, axis: int, index: Tensor) -> None:
        """Do what `torch.gather`, `Tensor.scatter_` or `Tensor.scatter_add_` does."""
        if index.dtype is not torch.int64 or not x.dtype is out.dtype is torch.float32:
            raise Unsupported
        indexed = x if op is Op.GATHER else out
        if not 0 < index.ndim == x.ndim == out.ndim or not indexed.numel():
            raise Unsupported
        strides = list(indexed.stride())
        strides[axis] = 0
        operands = [
            y.as_strided(index.shape, strides if y is indexed else y.stride()) for y in (out, x)
        ]
        operands += index, self._has_bad_index.expand(index.shape)
        self._loop(op, operands, indexed.shape[axis], indexed.stride(axis))

    def multiply(self, out: Tensor, a: Tensor, b: Tensor, *, adds: bool) -> None:
        """Write the matrix product to `out`, or add it."""
        is_float = a.dtype is b.dtype is out.dtype is torch.float32
        if not (is_float and out.is_contiguous() and a.numel() and b.numel()):
            raise Unsupported
        if 1 not in b.stride():
            b = self.apply(Op.COPY, b)
        depth, columns = b.shape
        call = ProductCall(
            adds, len(a), depth, columns, out.data_ptr(),
            a.data_ptr(), a.stride(0), a.stride(1), b.data_ptr(), b.stride(0), b.stride(1),
            scratch(padded(depth) * padded(columns)),
        )  # fmt: skip
        self._launch(self._library.product, list(call), [out, a, b])

    def _loop(
        self, op: Op, operands: list[Tensor], axis_size: int = 0, axis_stride: int = 0
    ) -> None:
        """Do `op` for each entry of `operands`, which have one shape."""
        shape = operands[0].shape
        loops = _merge(
            list(zip(shape, zip(*(x.stride() for x in operands), strict=True), strict=True))
        )
        if len(loops) > _LOOPS or operands[0].dtype not in _DTYPES:
            raise Unsupported
        if not math.prod(shape):
            return
        if loops and loops[-1][0] < _LONG_ENOUGH:
            loops.sort(key=lambda loop: loop[0])
        loops = [(1, (0,) * len(operands))] * (_LOOPS - len(loops)) + loops
        outer, middle, inner = (size for size, _ in loops)
        numbers = list(LoopCall(op, outer, middle, inner, axis_size, axis_stride))
        for number, x in enumerate(operands):
            numbers += Operand(x.data_ptr(), _DTYPES[x.dtype], *(own[number] for _, own in loops))
        numbers += Operand(0, FLOAT32, 0, 0, 0) * (_OPERANDS - len(operands))
        self._launch(self._library.loop, numbers, operands)

    def _launch(self, kernel: Kernel, numbers: list[int], tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self.keep(tensor)
        launch(kernel, [pack_arguments(numbers)])

    def _join_pending(self) -> None:
        if not self._pending:
            return
        numbers = [len(self._pending)]
        for kernel, arguments in self._pending:
            self._arguments.append(arguments)
            numbers += kernel.address, address_of(arguments)
        self._steps.append(partial(self._library.run_program.call, pack_arguments(numbers)))
        self._pending = []


def _as_input(value: Value) -> Tensor:
    if isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.float32)
    if not isinstance(value, Tensor) or value.dtype not in (torch.float32, torch.bool):
        raise Unsupported
    return value


def _merge(loops: list[tuple[int, tuple[int, ...]]]) -> list[tuple[int, tuple[int, ...]]]:
    """Make fewer of some nested loops, each of which is a size and its operands' strides."""
    merged: list[tuple[int, tuple[int, ...]]] = []
    for size, strides in loops:
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple(size * stride for stride in strides):
            size *= merged.pop()[0]
        merged.append((size, strides))
    return merged
