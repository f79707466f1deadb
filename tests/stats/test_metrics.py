"""What the last row of a run shows."""

import pytest

from asyncrl.replay.source import SourceTraits
from asyncrl.roles.coordinator import Coordinator
from asyncrl.stats.metrics import Metrics
from asyncrl.stats.stop import StopRule


@pytest.mark.parametrize(
    ("reason", "mean"),
    [("steps", 2), ("iterations", 2), ("interrupted", 2), ("return", 1), ("episode_length", 1)],
)
def test_episodes_reported_after_the_stop_enter_the_means_unless_a_mean_called_it(reason, mean):
    metrics = Metrics(window=10)
    coordinator = Coordinator(
        metrics, StopRule({}), SourceTraits(unroll=1), on_fault=print, on_report=print
    )
    metrics.add_episode(1.0, 5)
    coordinator.stop(reason)
    metrics.add_episode(3.0, 5)
    assert (metrics.row()["episodes"], metrics.row()["episode_return"]) == (2, mean)
