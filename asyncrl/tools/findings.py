"""What a trial of an env finds."""

from dataclasses import field
from typing import Any

from asyncrl.wire import message


@message
class Problem:
    """`what` completes the sentence "It ...". Unless it `is_error`, training can live with it."""

    what: str
    remedy: str
    is_error: bool = False


@message
class Findings:
    problems: list[Problem] = field(default_factory=list)
    spaces: dict[str, Any] | None = None
    is_coroutine: bool = False
    seconds: dict[str, float] = field(default_factory=dict)
    """The mean of each kind of call that was completed: `start`, `reset` and `step`."""
    computing: float = 1.0
    """The share of a step's time for which its process had a CPU."""
    steps: int = 0
    episodes: int = 0
    needs_processes: bool = False
    """Whether copies in one process affect each other."""
