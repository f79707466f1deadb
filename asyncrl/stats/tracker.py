"""What the adapters for experiment trackers, such as W&B and MLflow, have in common.

An adapter knows its tracker and nothing of a run's folder. `training/tracking.py` joins the two.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

DEFAULT_PROJECT = "asyncrl"
"""The project or experiment that takes a run, unless the tracker's own settings name another."""

Outcome: TypeAlias = Literal["finished", "interrupted", "failed"]


class Histogram(NamedTuple):
    """Finite values, of which there is at least one, and how often each came."""

    values: NDArray[np.float64]
    counts: NDArray[np.float64]


class TrackerRun(NamedTuple):
    """Where a tracker keeps one run."""

    id: str
    project: str


@dataclass(frozen=True, kw_only=True)
class RunDescription:
    """What a tracker is told of a training run. None of it is secret."""

    folder: Path
    name: str
    group: str | None
    """The name that it shares with its other seeds, if its folder shows that it has any."""
    settings: Mapping[str, Any]
    """By dotted name."""
    earlier: tuple[TrackerRun, ...]
    """Where its earlier invocations were logged, the newest last."""


class Tracker(ABC):
    """An open run in an experiment tracker."""

    name: ClassVar[str]
    """Its name in the setting `sinks`."""
    run: TrackerRun

    @abstractmethod
    def __init__(self, description: RunDescription) -> None:
        """Go on with one of the earlier runs, or else begin one, and log the settings."""

    @abstractmethod
    def log(self, values: Mapping[str, float | Histogram], env_steps: int) -> None:
        """Log one row of metrics, or one report."""

    @abstractmethod
    def finish(self, outcome: Outcome) -> None:
        """Send what is left, and mark the run as ended."""
