"""What travels in place of unrolls when a policy does part of the learning where it acts."""

from typing import Any

from asyncrl.data.trees import Array
from asyncrl.wire import message


@message
class Digest:
    """What a policy's `digest` made of the unrolls of `streams`, which held `steps` steps."""

    streams: Array
    steps: int
    results: list[Any]


@message
class Results:
    """The results of `digest` that were waiting, from any workers: `learn.batch` or more."""

    values: list[Any]
    env_steps: int
    """Before this batch: the clock for schedules."""
