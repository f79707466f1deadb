"""Move between NumPy and a torch device."""

import numpy as np
import torch
from torch import Tensor

from asyncrl.data.trees import Array
from asyncrl.errors import UsageError


def choose_device(name: str) -> torch.device:
    """Return the device that the setting `device` asks for."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"device is {name}, but torch finds no such GPU. Set device=cpu or auto.")
    return device


def to_tensor(array: Array, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`.

    On the CPU, the tensor shares the array's memory, unless that is read-only.
    """
    return torch.from_numpy(array if array.flags.writeable else np.array(array)).to(device)


def to_numpy(tensor: Tensor) -> Array:
    """Return a copy that later training won't change."""
    return tensor.detach().to("cpu", copy=True).numpy()
