"""Products in bfloat16, for the large layers that a learner trains on pictures.

On a CPU that has instructions for them, they are two or three times as fast. Weights and the
optimiser stay float32, and so does everything that acts.
"""

from collections.abc import Mapping
from typing import Any

import torch


def has_bfloat16(model: Mapping[str, Any]) -> bool:
    """Say whether `model.bfloat16` is set, and this machine's CPU has the instructions."""
    capabilities = torch.cpu.get_capabilities()
    return bool(model["bfloat16"] and any(map(capabilities.get, ("avx512_bf16", "amx_bf16"))))


def in_bfloat16() -> torch.autocast:
    """Return a context in which the CPU's convolutions and matrix products are in bfloat16."""
    return torch.autocast("cpu", torch.bfloat16, cache_enabled=False)
