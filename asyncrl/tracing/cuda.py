"""Trace a call on a GPU, as a CUDA graph."""

import gc
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asyncrl.tracing.guards import Guards
from asyncrl.tracing.operations import OperationWatcher, tensors_in

_capturing = threading.Lock()  # Torch can capture only one graph at a time in a process.


class CudaTracing:
    """Captures graphs that share their memory, and so are to run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # The default stream can't be captured.
        self._pool = torch.cuda.graph_pool_handle()
        self._first_graph: Any = None  # A pool can't be used again once it has no graph.

    def __call__(
        self, call: Callable[[], Tensor], guards: Guards
    ) -> tuple[Callable[[], None] | None, Tensor, int]:
        """Do what `trace_on_cpu` does. Capturing runs `call`'s Python a second time."""
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        replay = None
        # The backward pass is to be in this thread too, where it is watched and has its handles.
        with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
            with _StaysOnGpu(guards).watching():  # An ordinary call, which also loads the kernels.
                result = call()
            if not guards.obstacle:
                try:
                    replay = self._capture(lambda: result.copy_(call()))
                except RuntimeError as error:  # Not every kernel can be captured.
                    guards.refuse(str(error).partition("\n")[0])
        usual.wait_stream(self._stream)
        return replay, result, 0

    def _capture(self, call: Callable[[], Any]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with _capturing:
            was_collecting = gc.isenabled()
            gc.disable()  # Freeing another graph would spoil the capture.
            try:
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    call()
                finally:
                    graph.capture_end()
            finally:
                if was_collecting:
                    gc.enable()
        self._first_graph = self._first_graph or graph
        return graph.replay


class _StaysOnGpu(OperationWatcher):
    """Refuses a call with any tensor on the CPU, since a graph holds only the GPU's work."""

    def __init__(self, guards: Guards) -> None:
        super().__init__(guards)
        self._numbers: list[Tensor] = []  # Python's own, as torch wraps them. They are constants.

    def run(self, operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        result = operation(*arguments, **keywords)
        if operation is torch.ops.aten.scalar_tensor.default:
            self._numbers.append(result)
        for tensor in tensors_in([result, *arguments, *keywords.values()]):
            if tensor.is_cpu and not any(tensor is number for number in self._numbers):
                self.guards.refuse(f"it has a tensor on the CPU, in {operation.overloadpacket}")
        return result
