"""The batches that replay hands to an off-policy learner. Treat their arrays as read-only."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from asyncrl.data.rows import ENV_STATE, NEXT_ENV_STATE
from asyncrl.data.trees import Array, Tree, tree_get, tree_map
from asyncrl.wire import message

PRIORITIES = "priorities"
"""Among the metrics that `learn` yields: how much each sample of the batch deserves replay, [B]."""
DEMONSTRATION = "asyncrl/demonstration"
"""Among the extras, under `replay.demonstrations`: whether a row is of those. Its others are 0."""
RETURN = "asyncrl/return"
"""Among the extras, if the algorithm asks for it: the discounted sum of its episode's rewards so
far, in which the newest counts most."""
ROW, NEXT_ROW = "asyncrl/row", "asyncrl/next_row"
"""Among the extras of transitions that are cut from sequences: where their observations are, in
the [T, B] rows flattened."""


@message
class Transitions:
    """B actions, each with what came of it over `learn.n_step` steps, or to its episode's end.

    The target for its value is `reward + discount * value(next_observation)`.
    """

    streams: Array
    keys: Array
    """Replay's names for these samples."""
    weight: Array
    """Importance weights, at most 1, which undo the bias of prioritised sampling."""
    observation: Tree
    action: Tree
    extras: dict[str, Array]
    reward: Array
    """The discounted sum over the steps."""
    discount: Array
    """`learn.gamma` to the number of steps, or 0 if the episode terminated."""
    next_observation: Tree
    env_steps: int = 0
    """Of the whole run so far: the clock for schedules."""
    steps_per_truncation: int = 0
    """How many steps the envs have taken for each episode that was truncated, or 0 if none was."""


@message
class Sequences:
    """T rows in a row of each of B streams. They may span episodes, as the flags show."""

    streams: Array  # [B]
    keys: Array  # [B]
    weight: Array  # [B]
    state: Tree  # [B, ...]: the policy's memory before the first row, if there is `context`.
    observation: Tree  # [T, B, ...]
    reward: Array  # [T, B]: row t + 1 holds the reward for action t.
    is_first: Array  # [T, B]
    is_last: Array  # [T, B]
    is_terminal: Array  # [T, B]
    action: Tree  # [T, B, ...]
    extras: dict[str, Array]  # [T, B, ...]
    version: Array  # [T, B]: of the weights that acted.
    context: int = 0
    """How many of the rows, at the start, are only there to bring the memory up to date."""
    env_steps: int = 0
    steps_per_truncation: int = 0

    @property
    def stepped(self) -> Array:
        """[T - 1, B]: where the action was carried out, and led to the next row."""
        return ~self.is_first[1:]


Samples: TypeAlias = Transitions | Sequences


@message
class PolicySamples:
    """A batch for one of the policies of many agents."""

    policy: str
    samples: Samples
    games: list[tuple[int, float]]
    """In self-play, the opponent and the score of each game that has ended since the last batch."""


_OF_A_SEQUENCE = ("streams", "keys", "weight", "state")


def split_samples(samples: Samples, size: int, env_steps: int) -> list[Samples]:
    """Cut samples that were drawn at once into batches, the largest weight of each being 1."""
    columns = {name: x for name, x in vars(samples).items() if not isinstance(x, int)}
    by_time = set(columns) - set(_OF_A_SEQUENCE) if isinstance(samples, Sequences) else set()
    batches = []
    for start in range(0, len(samples.keys), size):
        part = slice(start, start + size)
        own = {
            n: tree_get(x, (slice(None), part) if n in by_time else part)
            for n, x in columns.items()
        }
        own["weight"] = own["weight"] / own["weight"].max()
        batches.append(replace(samples, **own, env_steps=env_steps))
    return batches


def join_samples(batches: Sequence[Any]) -> Samples:
    """Return a copy of `batches` as one. They are of one kind, and have the same extras."""
    first: Samples = batches[0]
    joined = {}
    for name, column in vars(first).items():
        if not isinstance(column, int):
            axis = int(isinstance(first, Sequences) and name not in _OF_A_SEQUENCE)
            columns = (getattr(batch, name) for batch in batches)
            joined[name] = tree_map(partial(_concatenate, axis=axis), *columns)
    return replace(first, **joined)


def _concatenate(*arrays: Array, axis: int) -> Array:
    return np.concatenate(arrays, axis)


def sum_steps(
    reward: Array, is_terminal: Array, taken: Array, gamma: float
) -> tuple[Array, Array, Array]:
    """Return the reward, the discount and the number of steps of n-step transitions.

    The arguments are [n, ...], and are of the row that each step leads to. `taken` is false where
    that row opens another episode. A transition ends before such a step, or with a terminal one.
    """
    taken = taken.copy()
    taken[1:] &= ~is_terminal[:-1]
    taken = np.logical_and.accumulate(taken)
    steps = taken.sum(0)
    total = np.tensordot(gamma ** np.arange(len(taken)), reward * taken, 1)
    return total, gamma**steps * ~(is_terminal & taken).any(0), steps


def cut_transitions(sequences: Sequences, n_step: int, gamma: float) -> Transitions:
    """Return a transition for each row that has the context before it and `n_step` rows after it.

    They are [length, B], flattened. One whose action was never carried out has a weight of 0.
    """
    rows, width = sequences.reward.shape
    times = np.arange(sequences.context, rows - n_step)
    ahead = times + np.arange(1, n_step + 1)[:, None]  # [n_step, length]
    reward, discount, steps = sum_steps(
        sequences.reward[ahead], sequences.is_terminal[ahead], ~sequences.is_first[ahead], gamma
    )
    row = (times[:, None] * width + np.arange(width)).ravel()
    next_row = row + steps.ravel() * width

    def take(columns: Tree, index: Array) -> Tree:
        return tree_map(lambda x: x.reshape(-1, *x.shape[2:])[index], columns)

    extras = take(sequences.extras, row) | {ROW: row, NEXT_ROW: next_row}
    if ENV_STATE in extras:
        extras[NEXT_ENV_STATE] = take(sequences.extras[ENV_STATE], next_row)
    return Transitions(
        streams=np.tile(sequences.streams, len(times)),
        keys=np.tile(sequences.keys, len(times)),
        weight=(sequences.weight * (steps > 0)).ravel(),
        observation=take(sequences.observation, row),
        action=take(sequences.action, row),
        extras=extras,
        reward=reward.ravel(),
        discount=discount.ravel(),
        next_observation=take(sequences.observation, next_row),
        env_steps=sequences.env_steps,
        steps_per_truncation=sequences.steps_per_truncation,
    )
