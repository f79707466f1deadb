import pytest

from asyncrl.cli.display import _lay_out
from asyncrl.stats.metrics import Metrics
from asyncrl.training.progress import describe_row

ROW = Metrics(1).row() | {"env_steps": 12_345_678, "episode_return": -1.5, "stats/picked": 3}


@pytest.mark.parametrize("width", [20, 40, 200])
def test_the_live_line_breaks_between_fields_and_loses_none(width):
    lines = _lay_out(ROW, 90, width).plain.splitlines()
    assert max(map(len, lines)) <= width and "  ".join(lines) == describe_row(ROW, 90)
