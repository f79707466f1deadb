"""Refuse a run that would exceed the limits on memory or on open files, before it starts.

The operating system itself would promise the memory, and later kill the process. Each estimate here
is a lower bound.
"""

from itertools import pairwise

import psutil

from asyncrl.actors.descriptors import allow_descriptors
from asyncrl.actors.platform import free_memory
from asyncrl.config.schema import Settings
from asyncrl.data.spaces import Spaces, empty_column, leaves
from asyncrl.errors import UsageError
from asyncrl.nets.features import image_axes

# The least memory that each takes.
_ENV_BYTES = 20_000
_WORKER_BYTES = 8_000_000
_WEIGHT_BYTES = 32  # A weight has a gradient, Adam's moments, and a snapshot.
_ROW_BYTES = 32  # Without its observation.
_COPIES_OF_A_BATCH = 3
_DESCRIPTORS_OF_A_WORKER = 11
_DESCRIPTORS_OF_A_RUN = 48


def check_envs(settings: Settings, workers: int) -> None:
    """Refuse more envs or workers than fit in memory, or than there are file descriptors for.

    The soft limit on open files is raised if that is needed.
    """
    envs = 0 if settings.is_vector else settings.envs + settings.eval_envs
    _check_memory(
        envs * _ENV_BYTES, f"{envs:,} envs", "Lower envs, or share them among hosts with --listen."
    )
    _check_memory(workers * _WORKER_BYTES, f"{workers:,} workers", "Lower workers.")
    needed = psutil.Process().num_fds() + _DESCRIPTORS_OF_A_RUN + workers * _DESCRIPTORS_OF_A_WORKER
    limit = allow_descriptors(needed)
    if needed > limit:
        raise UsageError(
            f"{workers:,} workers need about {needed:,} open files, and the hard limit is "
            f"{limit:,}. Lower workers, or have the limit raised (`ulimit -Hn`)."
        )


def check_network(settings: Settings, inputs: int = 0) -> None:
    """Refuse a model whose weights don't fit in memory, unless a guest is to learn.

    `inputs` is the size of an observation without its images, known only once an env is built.
    """
    model = settings.model
    memory = 0 if model.memory == "none" else model.memory_size
    dense = sum(fan_in * fan_out for fan_in, fan_out in pairwise([inputs + memory, *model.hidden]))
    convolutions = sum(
        channels_in * channels * kernel**2
        for (channels_in, _, _), (channels, kernel, _) in pairwise(model.cnn or ())
    )
    recurrent = 3 * memory * (inputs + memory)
    critics = settings.learn.get("critics")
    if not isinstance(critics, int):
        critics = 1
    own_widths = settings.learn.get("critic_hidden")
    if isinstance(own_widths, list) and all(isinstance(width, int) for width in own_widths):
        dense = max(dense, sum(a * b for a, b in pairwise([inputs + memory, *own_widths])))
    weights = dense * critics + convolutions + recurrent
    if settings.learner.place != "guest":
        _check_memory(
            weights * _WEIGHT_BYTES, f"the {weights:,} weights of model", "Use smaller layers."
        )


def check_unrolls(envs: int, unroll: int, observed: int = 0) -> None:
    """Refuse a batch of unrolls that doesn't fit in memory.

    `observed` is the bytes of an observation, if that is known.
    """
    rows = envs * unroll
    size = _ROW_BYTES + observed
    what = f"envs times unroll is {rows:,} rows of {size:,} bytes, which"
    _check_memory(_COPIES_OF_A_BATCH * rows * size, what, "Lower either.")


def check_spaces(settings: Settings, unroll: int, spaces: Spaces) -> None:
    """Check the unrolls and the network again, with the size of an observation."""
    columns = [(leaf, empty_column(leaf, 1)) for _, leaf in leaves(spaces.observation)]
    check_unrolls(settings.envs, unroll, sum(column.nbytes for _, column in columns))
    if settings.model.encoder is None and not settings.model.ignore:
        inputs = sum(column.size for leaf, column in columns if not image_axes(leaf))
        check_network(settings, inputs)


def _check_memory(needed: int, what: str, remedy: str) -> None:
    free = free_memory()
    if needed > free:
        raise UsageError(
            f"{what} need at least {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is "
            f"free. {remedy}"
        )
