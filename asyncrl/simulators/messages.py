"""What the role that answers simulators and the run's main process say to each other."""

from dataclasses import field

from asyncrl.data.trees import Array
from asyncrl.roles.messages import Described, WorkerStats
from asyncrl.wire import Service, message

SIMULATORS = "simulators"
"""The metric of how many are connected."""
UNUSED_STEPS = "unused_steps"
"""The metric of their steps that never reached replay."""
OVERRIDDEN_STEPS = "overridden_steps"
"""The metric of their steps with another action than the one given."""


@message
class SimulatorSetup:
    """The first message to the role."""

    needs_spaces: bool
    """Whether the run is waiting for a client to declare them."""


@message
class Progress:
    """What the simulators have done since the last message."""

    connected: int
    steps: int
    stats: WorkerStats


@message
class Trial:
    """A request to have these weights play the next episodes that begin, outside training."""

    number: int = field(default=0, kw_only=True)
    """To be given back with its result."""
    weights: dict[str, Array]
    explore: bool
    max_steps: float
    """An episode is scored as it stands after this many."""
    episodes: int
    is_urgent: bool
    """Whether the run is waiting for the result. If so, it ends with what it has when all
    simulators have gone; and if not, it waits for more."""


@message
class TrialResult:
    """The answer to a `Trial`. Each list has an entry for each episode."""

    number: int
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    crashed: list[bool] = field(default_factory=list)
    """Whether its simulator vanished or fell silent."""
    successes: list[float | None] = field(default_factory=list)


FromSimulators = Described | Progress | TrialResult
ToSimulators = SimulatorSetup | Trial
CONTROL: Service[FromSimulators, ToSimulators] = Service("simulator-control")
"""Served in the main process. After `SimulatorSetup`, each `Trial` gets a `TrialResult`."""
