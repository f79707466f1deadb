"""What passes between hindsight replay and an env that has goals, as Gymnasium-Robotics' do."""

from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.data.spaces import Space
from asyncrl.data.trees import Array, Tree
from asyncrl.wire import encode, message

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
"""The keys of an observation that hold its goals."""
SUCCESS = "is_success"
"""The key of `info` that says whether the goal has been reached."""
METHOD = "asyncrl/judge_goals"
"""Every env answers a call of this name, with a `GoalQuery`, by a `GoalAnswer`."""
MAX_INFO_ENTRY = 1 << 10
"""An entry of `info` that takes more bytes than this is not stored."""


@message
class GoalQuery:
    """N steps, each to be judged by the goal that it had and by another."""

    achieved: Tree
    old_goal: Tree
    new_goal: Tree
    infos: list[bytes]
    is_terminal: Array


@message
class GoalAnswer:
    """What an env makes of a `GoalQuery`; or if its code raised, only the `error`."""

    error: str | None = None
    reward: Array | None = None  # [2, N]: by the old goal, and by the new.
    terminated: Array | None = None  # Likewise, if the env has `compute_terminated`.
    ended_in_success: Array | None = None  # [N]: the step was terminal, and reached its old goal.

    def fits(self, query: GoalQuery) -> bool:
        """Say whether this has the form of an answer to `query`, as one from a guest might not."""
        if self.error is not None:
            return isinstance(self.error, str) and bool(self.error)
        count = len(query.infos)
        return (
            _is_array(self.reward, np.float64, 2, count)
            and _is_array(self.ended_in_success, bool, count)
            and (self.terminated is None or _is_array(self.terminated, bool, 2, count))
        )


def _is_array(value: object, dtype: type, *shape: int) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == dtype and value.shape == shape


def has_goals(observation: Space) -> bool:
    """Say whether observations hold an achieved and a desired goal."""
    return isinstance(observation, spaces.Dict) and {ACHIEVED, DESIRED} <= observation.keys()


def encode_infos(infos: list[Any]) -> list[bytes]:
    """Return plain infos as bytes, without any entries that are too large to keep for each row."""
    encoded = []
    for info in infos:
        data = encode(info)
        if len(data) > MAX_INFO_ENTRY:
            entries = info.items() if isinstance(info, dict) else ()
            data = encode({key: x for key, x in entries if len(encode(x)) <= MAX_INFO_ENTRY})
        encoded.append(data)
    return encoded
