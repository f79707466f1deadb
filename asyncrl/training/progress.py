"""Put a run's progress and its end into words."""

from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from asyncrl.safe_text import safe_text

if TYPE_CHECKING:  # `asyncrl status` is to start quickly.
    from asyncrl.training.driver import Result

GAP = "  "
"""Between the fields of a row."""
_STATISTICS_SHOWN = 6


def describe_row(row: Mapping[str, Any], seconds_left: float | None = None) -> str:
    restarts = row["env_restarts"] + row["worker_restarts"] + row["role_restarts"]
    score = row["episode_return"]
    fields = [
        _clock(row["seconds"]),
        f"steps {row['env_steps']:,}",
        f"{row['steps_per_second']:,.0f} steps/s",
        "return -" if score is None else f"return {score:,.{2 if abs(score) < 100 else 1}f}",
        f"restarts {restarts:,}",
    ]
    if (evaluated := row.get("eval/episode_return")) is not None:
        fields.insert(4, f"evaluated {evaluated:,.{2 if abs(evaluated) < 100 else 1}f}")
    if row.get("envs_down"):
        fields.append(f"envs down {row['envs_down']:,}")
    if "guests" in row:
        fields.append(f"guests {row['guests']:,}")
    if seconds_left:
        fields.append(f"{_clock(seconds_left)} left")
    return GAP.join(filter(None, [*fields, describe_statistics(row, _STATISTICS_SHOWN)]))


def describe_statistics(row: Mapping[str, Any], most: int) -> str:
    """Show the first statistics of events that are numbers. Their names are an env's own text."""
    numbers = [
        f"{safe_text(repr(name.removeprefix('stats/'))[1:-1])} {value:,.6g}"
        for name, value in row.items()
        if name.startswith(("stats/", "totals/")) and isinstance(value, int | float)
    ]
    return GAP.join(numbers[:most] + [f"and {len(numbers) - most} more"] * (len(numbers) > most))


def describe_reason(reason: str) -> str:
    named = {"time_limit": "stopped unfinished at its time limit", "interrupted": "was interrupted"}
    return (named | {"failed": "failed"}).get(reason, f"met its stop rule ({reason})")


def describe_end(result: "Result") -> str:
    saved = (
        "nothing to save yet" if result.checkpoint == result.dir else f"saved {result.checkpoint}"
    )
    best = f"; the best is {result.best}" if result.best else ""
    ending = f"the run {describe_reason(result.reason)}; {saved}{best}"
    return "\n".join(filter(None, [result.bottleneck, ending]))


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9))))
