"""Refuse a run that can't fit. The system itself would promise the memory, and later kill us."""

from itertools import pairwise

from asyncrl.actors.platform import free_memory
from asyncrl.data.spaces import Spaces, empty_column, leaves
from asyncrl.errors import UsageError
from asyncrl.run.settings import Settings

# The least that each takes, in bytes. A weight has a gradient, Adam's moments, and a snapshot.
_ENV, _WORKER, _WEIGHT, _ROW = 20_000, 8_000_000, 32, 32
_COPIES_OF_A_BATCH = 3


def check_envs(settings: Settings, workers: int) -> None:
    envs = 0 if settings.is_vector else settings.envs + settings.eval_envs
    _check(envs * _ENV, f"{envs:,} envs", "Lower envs, or share them among hosts with --listen.")
    _check(workers * _WORKER, f"{workers:,} workers", "Lower workers.")


def check_network(settings: Settings) -> None:
    if settings.learner.place != "guest":
        hidden = settings.model.hidden
        weights = sum(inputs * outputs for inputs, outputs in pairwise(hidden))
        _check(weights * _WEIGHT, f"the {weights:,} weights of model.hidden", "Use smaller layers.")


def check_unrolls(settings: Settings, unroll: int, spaces: Spaces) -> None:
    """`spaces` are known only once an env has been built."""
    parts = leaves(spaces.observation) + leaves(spaces.action)
    size = _ROW + sum(empty_column(leaf, 1).nbytes for _, leaf in parts)
    rows = settings.envs * unroll
    what = f"envs times learn.unroll is {rows:,} rows of {size:,} bytes, which"
    _check(_COPIES_OF_A_BATCH * rows * size, what, "Lower either.")


def _check(needed: int, what: str, remedy: str) -> None:
    if needed > (free := free_memory()):
        raise UsageError(
            f"{what} need at least {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is "
            f"free. {remedy}"
        )
