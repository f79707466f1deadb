"""What passes between a caller's external env, the wrappers of training, and a policy.

The caller gives a `StepResult`. The wrappers make an `Observation` of that for the policy, and of
the policy's answer an `Action` for the caller. A wrapper that repeats actions skips the policy.
"""

from typing import Any, NamedTuple


class StepResult(NamedTuple):
    """What the caller's env returned from a step or a reset, after it has been checked."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Any
    state: Any
    """The caller's own object, from which the observation was made."""


class Observation(NamedTuple):
    """What the policy is to choose an action for."""

    value: Any
    reward: float
    is_first: bool
    info: Any
    is_last: bool = False
    """Whether it ends the episode, and so needs no action."""
    is_terminal: bool = False


class Action(NamedTuple):
    """What the caller is to step its env with."""

    value: Any


Pending = Observation | Action
"""What an episode waits on: the policy, unless the observation is its last; or the caller's env."""
