"""Products in bfloat16, for the large layers that a learner trains on pictures.

On a CPU that has instructions for them, they are two or three times as fast. Weights and the
optimiser stay float32, and so does everything that acts.
"""

from collections.abc import Mapping
from typing import Any

import torch

from asyncrl.engine.target import this_cpu


def has_bfloat16(model: Mapping[str, Any]) -> bool:
    """Say whether `model.bfloat16` is set, and this machine's CPU has the instructions."""
    cpu = this_cpu()
    return bool(model["bfloat16"]) and (cpu.has("avx512bf16") or cpu.has("amx-bf16"))


def in_bfloat16() -> torch.autocast:
    """Return a context in which the CPU's convolutions and matrix products are in bfloat16."""
    return torch.autocast("cpu", torch.bfloat16, cache_enabled=False)
