"""Show a run's progress: a line that updates on a terminal, and plain lines elsewhere."""

from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import anyio
from rich.console import Console
from rich.live import Live
from rich.text import Text

if TYPE_CHECKING:
    from asyncrl.run.training import Result, Run

_REFRESH = 0.25
_STATISTICS_SHOWN = 6
_GAP = "  "


async def show_progress(run: "Run", console: Console) -> None:
    """Return when the run has ended."""
    if not console.is_terminal or console.is_dumb_terminal:
        async for row in run:
            console.print(describe_row(row, run.seconds_left()))
        return
    with Live(
        console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    ) as live:
        try:
            while True:
                live.update(
                    _lay_out(run.metrics(), run.seconds_left(), console.width), refresh=True
                )
                with anyio.move_on_after(_REFRESH):
                    await run.wait()
                    return
        finally:
            live.update(_lay_out(run.metrics(), None, console.width))


def _lay_out(row: Mapping[str, Any], seconds_left: float | None, width: int) -> Text:
    """On a narrow terminal, lines break between fields."""
    lines = [""]
    for field in describe_row(row, seconds_left).split(_GAP):
        if lines[-1] and len(lines[-1] + _GAP + field) > width:
            lines.append("")
        lines[-1] += _GAP * bool(lines[-1]) + field
    text = Text("\n".join(lines))
    text.highlight_regex(r"(return|evaluated) \S+", "bold green")
    text.highlight_regex(r"restarts [1-9]\S*", "yellow")
    return text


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
    if "guests" in row:
        fields.append(f"guests {row['guests']:,}")
    if seconds_left:
        fields.append(f"{_clock(seconds_left)} left")
    return _GAP.join(filter(None, [*fields, describe_statistics(row, _STATISTICS_SHOWN)]))


def describe_statistics(row: Mapping[str, Any], most: int) -> str:
    """Show the first statistics of events that are numbers. Their names are an env's own text."""
    numbers = [
        f"{repr(name.removeprefix('stats/'))[1:-1]} {value:,.6g}"
        for name, value in row.items()
        if name.startswith(("stats/", "totals/")) and isinstance(value, int | float)
    ]
    return _GAP.join(numbers[:most] + [f"and {len(numbers) - most} more"] * (len(numbers) > most))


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
