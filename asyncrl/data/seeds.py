"""Derive independent seeds from a run's one seed."""

import secrets
import zlib

import numpy as np


def derive_seed(seed: int, label: str, *numbers: int) -> int:
    """Return a seed for `label` and `numbers` alone. Its 31 bits suit any simulator."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(label.encode()), *numbers))
    return int(sequence.generate_state(1)[0]) >> 1


def seed_or_random(seed: int | None) -> int:
    """Return `seed`, or if it is None, a new one of 31 bits."""
    return secrets.randbits(31) if seed is None else seed
