"""Show a run's progress: a line that updates on a terminal, and plain lines elsewhere."""

from collections.abc import Mapping
from typing import Any

import anyio
from rich.live import Live
from rich.text import Text

from asyncrl.cli.process import SafeConsole
from asyncrl.training.progress import GAP, describe_row
from asyncrl.training.train import Run

_REFRESH = 0.25  # Seconds between updates of the live line.


async def show_progress(run: Run, console: SafeConsole) -> None:
    """Show the run's newest metrics on `console`, until it has ended."""
    if not console.is_terminal or console.is_dumb_terminal:
        async for row in run:
            console.print_figures(describe_row(row, run.seconds_left()))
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
    """Return a row of metrics as coloured text. On a narrow terminal, it breaks between fields."""
    lines: list[str] = []
    for field in describe_row(row, seconds_left).split(GAP):
        if lines and len(lines[-1] + GAP + field) <= width:
            lines[-1] += GAP + field
        else:
            lines.append(field)
    text = Text("\n".join(lines))
    text.highlight_regex(r"(return|evaluated) \S+", "bold green")
    text.highlight_regex(r"(restarts|envs down) [1-9]\S*", "yellow")
    return text
