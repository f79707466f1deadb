"""Choose a torch device, and move arrays to it and back without waiting more than is needed.

A GPU runs its work from a queue, which the host fills ahead of it. An upload joins that queue, but
reading a result waits until the queue is empty. So arrays go up together, and come back together.
"""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.data.trees import Array, Tree, fetch, tree_leaves, tree_map
from asyncrl.errors import UsageError

_ALIGNMENT = 64  # Bytes.
_MOST_PINNED = 1 << 26  # Bytes. Torch never gives pinned memory back.


def choose_device(name: str) -> torch.device:
    """Return the device that the setting `device` asks for."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"device is {name}, but torch finds no such GPU. Set device=cpu or auto.")
    try:
        return torch.zeros((), device=device).device  # With its index, for use in any thread.
    except (RuntimeError, AssertionError) as error:  # The second is from a build without CUDA.
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"device is {name}, but torch can't use that GPU: {reason}. Install a build of torch "
            "that suits it and its driver, free its memory, or set device=cpu."
        ) from error


def set_up_gpu(*, deterministic: bool) -> None:
    """Set torch's switches for computing on a GPU. They are for the whole process."""
    # The optimiser keeps all weights in one buffer, so cuDNN copies an RNN's for each call.
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)  # An operation that can't be so then raises.


def to_tensor(array: Array, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`.

    On the CPU, the tensor shares the array's memory, unless that is read-only.
    """
    if device.type == "cpu":
        return torch.from_numpy(array if array.flags.writeable else np.array(array))
    return _upload([array], device)[0]


def to_tensors(tree: Tree, device: torch.device) -> Any:
    """`to_tensor` for each array of numbers in `tree`, in one transfer. The rest stays as it is."""
    if device.type == "cpu":
        return tree_map(lambda leaf: to_tensor(leaf, device) if _is_numbers(leaf) else leaf, tree)
    arrays = [leaf for _, leaf in tree_leaves(tree) if _is_numbers(leaf)]
    uploaded = dict(zip(map(id, arrays), _upload(arrays, device), strict=True))
    return tree_map(lambda leaf: uploaded.get(id(leaf), leaf), tree)


def to_numpy(tensor: Tensor) -> Array:
    """Return a copy that later training won't change."""
    return tensor.detach().to("cpu", copy=True).numpy()


def to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """`to_numpy` for each of `tensors`, in one transfer."""
    fetched = zip(tensors, fetch(list(tensors.values())), strict=True)
    return {name: to_numpy(x) if isinstance(x, Tensor) else x for name, x in fetched}


def torch_type(dtype: Any) -> torch.dtype:
    """Return torch's name for a NumPy dtype."""
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _is_numbers(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype != object


def _upload(arrays: list[Array], device: torch.device) -> list[Tensor]:
    """Pack `arrays` into one buffer, queue its transfer, and return views of the GPU's copy."""
    if not arrays:
        return []
    spans, size = [], 0
    for array in arrays:
        spans.append(slice(size, size + array.nbytes))
        size += array.nbytes + -array.nbytes % _ALIGNMENT
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=size <= _MOST_PINNED)
    staged_bytes = staged.numpy()
    for array, span in zip(arrays, spans, strict=True):
        staged_bytes[span].view(array.dtype).reshape(array.shape)[...] = array
    buffer = staged.to(device, non_blocking=True)
    # With `data`, autograd doesn't take a change to one of them for a change to all.
    return [
        buffer[span].view(torch_type(array.dtype)).view(array.shape).data
        for array, span in zip(arrays, spans, strict=True)
    ]
