"""Seed the global random generators, which many envs use instead of `self.np_random`."""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def seed_globals(seed: int) -> None:
    """Seed this process's global generators. Forked workers would otherwise share NumPy's."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def global_states() -> tuple[Any, ...]:
    """Return the states of this process's global generators."""
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(), torch and torch.get_rng_state()


def restore_global_states(states: tuple[Any, ...]) -> None:
    python, numpy, torch = states
    random.setstate(python)
    np.random.set_state(numpy)
    if torch is not None:
        sys.modules["torch"].set_rng_state(torch)


class OwnGenerators:
    """One env's own state of `random` and `numpy.random`, in force only during its calls.

    What an env draws then doesn't depend on which envs share its process.
    """

    def __init__(self, seed: int) -> None:
        self._states: Any = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, made to draw from this state."""

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            self._swap()
            try:
                return function(*arguments, **keywords)
            finally:
                self._swap()

        return call

    def _swap(self) -> None:
        python, numpy = self._states
        self._states = random.getstate(), np.random.get_state()
        random.setstate(python)
        np.random.set_state(numpy)
