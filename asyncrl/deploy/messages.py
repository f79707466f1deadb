"""What passes between a caller, the wrappers of training, and a policy."""

from typing import Any, NamedTuple


class Report(NamedTuple):
    """What the caller's world has done. `state` is the caller's own object."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Any
    state: Any


class Question(NamedTuple):
    """The policy is to choose."""

    observation: Any
    reward: float
    is_first: bool
    info: Any


class Order(NamedTuple):
    """The caller is to act."""

    action: Any


Turn = Question | Order | None
"""None once the episode is over."""
