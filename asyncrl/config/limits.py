"""Refuse a run that can't fit. The system itself would promise the memory, and later kill us."""

from itertools import pairwise

import psutil

from asyncrl.actors.descriptors import allow_descriptors
from asyncrl.actors.platform import free_memory
from asyncrl.config.schema import Settings
from asyncrl.data.spaces import Spaces, empty_column, leaves
from asyncrl.errors import UsageError
from asyncrl.nets.features import image_axes

# The least that each takes, in bytes. A weight has a gradient, Adam's moments, and a snapshot.
_ENV, _WORKER, _WEIGHT, _ROW = 20_000, 8_000_000, 32, 32
_COPIES_OF_A_BATCH = 3
_DESCRIPTORS_OF_A_WORKER, _DESCRIPTORS_OF_A_RUN = 11, 48


def check_envs(settings: Settings, workers: int) -> None:
    envs = 0 if settings.is_vector else settings.envs + settings.eval_envs
    _check(envs * _ENV, f"{envs:,} envs", "Lower envs, or share them among hosts with --listen.")
    _check(workers * _WORKER, f"{workers:,} workers", "Lower workers.")
    needed = psutil.Process().num_fds() + _DESCRIPTORS_OF_A_RUN + workers * _DESCRIPTORS_OF_A_WORKER
    if needed > (limit := allow_descriptors(needed)):
        raise UsageError(
            f"{workers:,} workers need about {needed:,} open files, and the hard limit is "
            f"{limit:,}. Lower workers, or have the limit raised (`ulimit -Hn`)."
        )


def check_network(settings: Settings, inputs: int = 0) -> None:
    """The count is a floor. `inputs` are known only once an env has been built."""
    model = settings.model
    memory = 0 if model.memory == "none" else model.memory_size
    dense = sum(a * b for a, b in pairwise([inputs + memory, *model.hidden]))
    convolutions = sum(a[0] * b[0] * b[1] ** 2 for a, b in pairwise(model.cnn or ()))
    critics = own if isinstance(own := settings.learn.get("critics"), int) else 1
    weights = dense * critics + convolutions + 3 * memory * (inputs + memory)
    if settings.learner.place != "guest":
        _check(weights * _WEIGHT, f"the {weights:,} weights of model", "Use smaller layers.")


def check_unrolls(envs: int, unroll: int, observed: int = 0) -> None:
    """`observed` is the bytes of an observation, if that is known."""
    rows, size = envs * unroll, _ROW + observed
    what = f"envs times unroll is {rows:,} rows of {size:,} bytes, which"
    _check(_COPIES_OF_A_BATCH * rows * size, what, "Lower either.")


def check_spaces(settings: Settings, unroll: int, spaces: Spaces) -> None:
    parts = [(leaf, empty_column(leaf, 1)) for _, leaf in leaves(spaces.observation)]
    check_unrolls(settings.envs, unroll, sum(column.nbytes for _, column in parts))
    if settings.model.encoder is None and not settings.model.ignore:
        check_network(settings, sum(column.size for leaf, column in parts if not image_axes(leaf)))


def _check(needed: int, what: str, remedy: str) -> None:
    if needed > (free := free_memory()):
        raise UsageError(
            f"{what} need at least {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is "
            f"free. {remedy}"
        )
