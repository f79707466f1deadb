"""`asyncrl sweep` and `asyncrl train --seeds`: their progress, their results and their status."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import anyio
from rich.live import Live
from rich.text import Text

from asyncrl.cli.commands import UNFINISHED
from asyncrl.cli.process import SafeConsole, open_console, run_interruptibly
from asyncrl.config.layers import Layer
from asyncrl.sweeps.runner import Runner
from asyncrl.sweeps.seeds import read_seeds, train_seeds
from asyncrl.sweeps.sweep import DEFAULTS, SweepResult, describe_values, run_sweep
from asyncrl.training.progress import describe_row

_REFRESH = 0.5  # Seconds between updates of the live lines.
_BETWEEN_LINES = 60.0  # And between plain ones, where there is no terminal.


def run_sweep_command(file: str, layers: Sequence[Layer]) -> int:
    """Run or resume a sweep, and print how its finalists did."""

    async def sweep() -> int:
        watch = partial(_show_runs, console)
        result = await run_sweep(layers, file, say=console.print, watch=watch)
        console.print("\n".join(_describe_end(result)))
        return 0 if result.best else UNFINISHED

    with open_console() as console:
        return run_interruptibly(sweep)


def run_seeds(layers: Sequence[Layer], seeds: str) -> int:
    """Train or resume a run for each of the seeds that the text lists."""

    async def train() -> int:
        folder = await train_seeds(layers, read_seeds(seeds), partial(_show_runs, console))
        if folder is None:
            console.print("the runs stopped unfinished at their time limit")
            return UNFINISHED
        console.print(f"every seed met its stop rule. See them with: asyncrl plot {folder}")
        return 0

    with open_console() as console:
        return run_interruptibly(train)


async def _show_runs(console: SafeConsole, runner: Runner) -> None:
    """Show a line for each run that is under way, until cancelled."""

    def lines() -> str:
        return "\n".join(
            f"  {_short_name(folder)}  {describe_row(row) if row else 'starting'}"
            for folder, row in runner.rows.items()
        )

    while not console.is_terminal or console.is_dumb_terminal:
        await anyio.sleep(_BETWEEN_LINES)
        console.print_figures(lines())
    with Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as live:
        while True:
            live.update(Text(lines(), no_wrap=True, overflow="ellipsis"), refresh=True)
            await anyio.sleep(_REFRESH)


def _short_name(folder: Path) -> str:
    return f"{folder.parent.name}/{folder.name}"


def _describe_end(result: SweepResult) -> Iterator[str]:
    if result.best is None:
        yield "the sweep stopped unfinished at its time limit"
        return
    yield "\non the fresh seeds:"
    for each in result.finalists:
        spread = f"({min(each.scores):,.4g} to {max(each.scores):,.4g})" if each.scores else ""
        failures = f", and {each.failures} failed" if each.failures else ""
        values = describe_values(each.values)
        yield f"  {each.name:10} {each.mean:9,.4g} {spread}{failures}  {values}".rstrip()
    if result.finalists[0].name == DEFAULTS:
        yield "no trial beat the defaults"
    yield f"wrote {result.best}, which `asyncrl train --config` takes"
