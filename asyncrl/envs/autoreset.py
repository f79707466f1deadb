"""Find a native vector env's autoreset mode, from what it declares or from how its episodes end.

An env that declares no mode and gives no final observation can only be judged by the step after
each ending. In `NEXT_STEP` that step is a reset. In `SAME_STEP` it is the new episode's first.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.data.trees import Array, Tree, tree_leaves

FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")
_JUMP_RATIO = 4  # Of two squared changes in the observation, from which the larger is a reset.
_FEWEST_ENDINGS = 4  # Before observations alone can show the mode.
_ENDINGS_TO_TRUST = 16  # After so many that don't show `SAME_STEP`, rows are no longer withheld.


def declared_mode(env: Any) -> AutoresetMode | None:
    """Return the mode that a vector env declares, if it does.

    The attribute comes first: `metadata` is often the class's, and so may be another env's.
    """
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    mode = mode or getattr(env, "metadata", {}).get("autoreset_mode")
    return AutoresetMode(mode) if mode else None


def final_observations(infos: Any) -> Any:
    """Return the final observations in a vector env's `info`, or None if it has none."""
    if not isinstance(infos, Mapping):
        return None
    return next((infos[key] for key in FINAL_OBSERVATION_KEYS if key in infos), None)


class ModeEvidence:
    """Weighs what the endings of episodes say about whether an env resets in the same step.

    It does if the step after an ending

    - ends an episode too, which no reset does; or
    - pays a reward, unless the observation jumps then, as some envs pay for a reset too.

    It also does if, over several endings, the observation

    - jumps much further in the ending step than in the next; or
    - always returns to what `reset` gave in the ending step, and leaves that in the next.
    """

    def __init__(self, count: int) -> None:
        self.shows_same_step = False
        self._endings = 0
        self._first_observations = np.zeros((count, 0))
        self._newest_end_jump = np.zeros(count)
        self._total_end_jump = 0.0
        self._total_next_jump = 0.0
        self._always_ends_at_start = True

    @property
    def is_early(self) -> bool:
        """Whether too few episodes have ended for `NEXT_STEP` to be trusted."""
        return self._endings < _ENDINGS_TO_TRUST

    @property
    def suggests_same_step(self) -> bool:
        """Whether the endings so far fit `SAME_STEP` better, though they may not yet show it."""
        return self._always_ends_at_start or self._total_end_jump > self._total_next_jump

    def add_reset(self, observations: Tree) -> None:
        """Note what a call of `reset` gave."""
        self._first_observations = _as_vectors(observations)

    def add_step(
        self, *, before: Tree, after: Tree, rewards: Array, had_ended: Array, ends: Array
    ) -> None:
        """Weigh a step that changed the observations from `before` to `after`.

        `had_ended` and `ends` say whose episodes ended in the previous step, and in this one.
        """
        old = _as_vectors(before)
        new = _as_vectors(after)
        with np.errstate(invalid="ignore"):  # An entry that stays infinite has not changed.
            jumps = np.nansum(np.square(new - old), axis=1)
        end_jumps = self._newest_end_jump[had_ended]
        next_jumps = jumps[had_ended]
        self._newest_end_jump[ends] = jumps[ends]

        self._endings += len(next_jumps)
        self._total_end_jump += float(end_jumps.sum())
        self._total_next_jump += float(next_jumps.sum())
        was_at_start = (old == self._first_observations).all(axis=1)[had_ended]
        self._always_ends_at_start &= bool(was_at_start.all() and next_jumps.all())

        is_paid = rewards[had_ended] != 0
        jumps_when_paid = next_jumps[is_paid].sum() >= _JUMP_RATIO * end_jumps[is_paid].sum()
        pays_for_reset = jumps_when_paid and next_jumps[is_paid].any()
        if ends[had_ended].any() or (is_paid.any() and not pays_for_reset):
            self.shows_same_step = True
        elif self._endings >= _FEWEST_ENDINGS:
            jumps_at_end = self._total_end_jump > _JUMP_RATIO * self._total_next_jump > 0
            self.shows_same_step = jumps_at_end or self._always_ends_at_start


def _as_vectors(observations: Tree) -> Array:
    """Return the numbers of a batch of observations, as floats of [N, entries]."""
    columns = [column for _, column in tree_leaves(observations)]
    numbers = [column.reshape(len(column), -1) for column in columns if column.dtype != object]
    return np.concatenate([np.zeros((len(columns[0]), 0)), *numbers], 1)
