"""Seed the global random generators, which many envs use instead of `self.np_random`."""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


def seed_globals(seed: int) -> None:
    """Seed this process's global generators. Forked workers would otherwise share NumPy's."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


class GlobalStates(NamedTuple):
    """The states of a process's global generators. `torch` is None if that is not imported."""

    python: Any
    numpy: Any
    torch: Any


def global_states() -> GlobalStates:
    """Return the states of this process's global generators."""
    torch = sys.modules.get("torch")
    torch_state = torch.get_rng_state() if torch else None
    return GlobalStates(random.getstate(), np.random.get_state(), torch_state)


def restore_global_states(states: GlobalStates) -> None:
    """Put the global generators back as `global_states` found them."""
    random.setstate(states.python)
    np.random.set_state(states.numpy)
    if states.torch is not None:
        sys.modules["torch"].set_rng_state(states.torch)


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
        """Exchange the global generators' states with those that are kept here."""
        python, numpy = self._states
        self._states = random.getstate(), np.random.get_state()
        random.setstate(python)
        np.random.set_state(numpy)
