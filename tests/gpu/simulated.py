"""A simulated GPU. Its tensors are on the CPU, but keep CUDA's rules, and transfers are counted."""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
FROM_DATA = torch.asarray, torch.as_tensor, torch.tensor
WAITING = aten._local_scalar_dense, aten.nonzero, aten.masked_select


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "is_on_gpu")


def place_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().is_on_gpu = True
    return tensor


def names_gpu(device):
    return device is not None and torch.device(device).type == "cuda"


class Placement(TorchFunctionMode):
    """Answers where a tensor is, and moves it."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        keywords.pop("pin_memory", None)
        if function is torch._C._nn._parse_to:
            return function(*arguments, **keywords)
        if names_gpu(keywords.get("device")) and function is not Tensor.to:
            made = function(*arguments, **keywords | {"device": "cpu"})
            return self.move(made, to_gpu=True) if function in FROM_DATA else place_on_gpu(made)
        if function is Tensor.to:
            copy = keywords.pop("copy", False)
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments[1:], **keywords)
            tensor = arguments[0].to(dtype or arguments[0].dtype, copy=copy)
            return self.move(tensor, names_gpu(device), non_blocking) if device else tensor
        if arguments and isinstance(arguments[0], Tensor) and is_on_gpu(arguments[0]):
            if function is Tensor.cpu:
                return self.move(arguments[0], to_gpu=False)
            if function is Tensor.__deepcopy__:
                return place_on_gpu(function(*arguments, **keywords))
            if function in (Tensor.numpy, Tensor.__array__):
                raise TypeError("a GPU's tensor can't be an array")
            if function == Tensor.device.__get__:
                return CUDA
            if function in (Tensor.is_cpu.__get__, Tensor.is_cuda.__get__):
                return function == Tensor.is_cuda.__get__
        return function(*arguments, **keywords)

    def move(self, tensor, to_gpu, non_blocking=False):
        if is_on_gpu(tensor) == to_gpu:
            return tensor
        self.counts["waits"] += not non_blocking
        if to_gpu:
            self.counts.update(uploads=1, uploaded_bytes=tensor.nbytes)
            return place_on_gpu(tensor.clone())
        return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor, non_blocking=True)


class Kernels(TorchDispatchMode):
    """Refuses to mix devices, and leaves what the GPU computes on the GPU."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or the first operation would import the compiler.

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, Tensor)]
        is_in_backward = torch._C._current_autograd_node() is not None
        result = function(*arguments, **keywords or {})
        if not (any(map(is_on_gpu, tensors)) if tensors else is_in_backward):
            return result
        kind = function.overloadpacket
        if kind is aten.copy_:
            is_transfer = is_on_gpu(arguments[0]) != is_on_gpu(arguments[1])
            self.counts["waits"] += is_transfer and arguments[2:] != (True,)
            return result
        if any(x.ndim and x.numel() and not is_on_gpu(x) for x in tensors):
            raise RuntimeError(f"{function} was given tensors on the GPU and on the CPU")
        has_mask = kind is aten.index and any(x.dtype == torch.bool for x in tensors[1:])
        self.counts["waits"] += kind in WAITING or has_mask
        self.counts["kernels"] += not function.is_view
        for output in tree_leaves(result):
            if isinstance(output, Tensor):
                place_on_gpu(output)
        return result


@contextmanager
def simulated_gpu():
    """Give this thread a `cuda:0`. Yield counts of `waits`, `uploads`, `uploaded_bytes`, `kernels`.

    It has no streams and no CUDA graphs.
    """
    counts = Counter()
    cuda = {
        "device_count": lambda: 1,
        "Stream": mock.Mock(),
        "current_stream": mock.Mock(),
        "stream": nullcontext,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        stack.enter_context(Placement(counts))
        stack.enter_context(Kernels(counts))
        yield counts
