"""What the last row of a run shows."""

import pytest

from asyncrl.roles.reporter import Reporter
from asyncrl.stats.ledger import Ledger
from asyncrl.stats.stop import StopRule


@pytest.mark.parametrize(
    ("reason", "mean"),
    [("steps", 2), ("iterations", 2), ("interrupted", 2), ("return", 1), ("episode_length", 1)],
)
def test_episodes_reported_after_the_stop_enter_the_means_unless_a_mean_called_it(reason, mean):
    ledger = Ledger(window=10)
    reporter = Reporter(ledger, StopRule({}), print, print)
    ledger.add_episode(1.0, 5)
    reporter.stop(reason)
    ledger.add_episode(3.0, 5)
    assert (ledger.row()["episodes"], ledger.row()["episode_return"]) == (2, mean)
