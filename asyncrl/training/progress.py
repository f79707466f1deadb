"""Put a run's progress and its end into words."""

from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from asyncrl.safe_text import safe_text

if TYPE_CHECKING:  # `asyncrl status` is to start quickly.
    from asyncrl.training.driver import Result

GAP = "  "
"""What separates the fields in a line of progress."""
_STATISTICS_SHOWN = 6


def describe_row(row: Mapping[str, Any], seconds_left: float | None = None) -> str:
    """Return a line of progress for a row of metrics."""
    fields = [_clock(row["seconds"])]
    if row.get("updates") and not row["env_steps"]:  # It learns with no env.
        fields.append(f"updates {row['updates']:,}")
        if row.get("loss") is not None:
            fields.append(f"loss {row['loss']:.4g}")
    else:
        fields += [
            f"steps {row['env_steps']:,}",
            f"{row['steps_per_second']:,.0f} steps/s",
        ]
        if row.get("self_play/win_rate") is None:
            fields.append(f"return {_format_return(row['episode_return'])}")
        else:
            fields.append(f"wins {row['self_play/win_rate']:.0%}")
        if row.get("self_play/rating") is not None:
            fields.append(f"rating {row['self_play/rating']:,.0f}")
    if row.get("success_rate") is not None:
        fields.append(f"success {row['success_rate']:.0%}")
    if row.get("eval/win_rate") is not None:
        fields.append(f"evaluated wins {row['eval/win_rate']:.0%}")
    elif row.get("eval/episode_return") is not None:
        fields.append(f"evaluated {_format_return(row['eval/episode_return'])}")
    restarts = row["env_restarts"] + row["worker_restarts"] + row["role_restarts"]
    fields.append(f"restarts {restarts:,}")
    if row.get("envs_down"):
        fields.append(f"envs down {row['envs_down']:,}")
    if "guests" in row:
        fields.append(f"guests {row['guests']:,}")
    if "simulators" in row:
        fields.append(f"simulators {row['simulators']:,}")
    if row.get("unused_steps"):
        fields.append(f"unused steps {row['unused_steps']:,}")
    if seconds_left:
        fields.append(f"{_clock(seconds_left)} left")
    statistics = describe_statistics(row, _STATISTICS_SHOWN)
    if statistics:
        fields.append(statistics)
    return GAP.join(fields)


def describe_statistics(row: Mapping[str, Any], most: int) -> str:
    """Return the first `most` of a row's statistics of events, of those that are numbers.

    Their names are an env's own text, so they are escaped.
    """
    numbers = [
        f"{safe_text(repr(name.removeprefix('stats/'))[1:-1])} {value:,.6g}"
        for name, value in row.items()
        if name.startswith(("stats/", "totals/")) and isinstance(value, int | float)
    ]
    shown = numbers[:most]
    if len(numbers) > most:
        shown.append(f"and {len(numbers) - most} more")
    return GAP.join(shown)


def describe_reason(reason: str) -> str:
    """Say why a run ended, in words that complete "the run ..."."""
    unfinished = {
        "time_limit": "stopped unfinished at its time limit",
        "interrupted": "was interrupted",
        "failed": "failed",
    }
    return unfinished.get(reason, f"met its stop rule ({reason})")


def describe_end(result: "Result") -> str:
    """Return a run's last lines: any bottleneck, why it ended, and what it saved."""
    clauses = [f"the run {describe_reason(result.reason)}"]
    if result.checkpoint == result.dir:
        clauses.append("nothing to save yet")
    else:
        clauses.append(f"saved {result.checkpoint}")
    if result.best:
        clauses.append(f"the best is {result.best}")
    ending = "; ".join(clauses)
    return f"{result.bottleneck}\n{ending}" if result.bottleneck else ending


def _format_return(value: float | None) -> str:
    if value is None:
        return "-"
    decimals = 2 if abs(value) < 100 else 1
    return f"{value:,.{decimals}f}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9))))
