"""What `train`, `join`, `evaluate` and `serve` do, and the exit status of each."""

import json
import math
import signal
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from statistics import pstdev

import anyio
import numpy as np

from asyncrl.cli.display import show_progress
from asyncrl.cli.process import open_console, run_interruptibly
from asyncrl.cluster.guest import start_guest
from asyncrl.config.layers import Layer, merge
from asyncrl.data.scores import Score
from asyncrl.deploy.server import start_server
from asyncrl.rollouts.evaluate import Request
from asyncrl.rollouts.evaluator import Scores
from asyncrl.tools.evaluate import run_evaluation
from asyncrl.training.progress import describe_end, describe_statistics
from asyncrl.training.train import Run, retry_with_process_per_env, start_run
from asyncrl.wire.addresses import Address

UNFINISHED = 75
"""The exit status of a run that met its time limit, and is to be resumed."""


def run_train(layers: Sequence[Layer]) -> int:
    """Train, showing progress, and print how the run ended, even if it was interrupted."""
    runs: list[Run] = []  # The newest run, once one has started.
    debug = merge(layers).get("debug") is True

    async def train(given: Sequence[Layer]) -> int:
        async with start_run(given) as run:
            runs[:] = [run]
            await (run.wait() if debug else show_progress(run, console))
        return UNFINISHED if run.result.reason == "time_limit" else 0

    def on_signal(number: int) -> None:
        if runs and number == signal.SIGTERM:  # As from a scheduler, which will start us again.
            runs[0].hold_guests()

    with open_console(debug=debug) as console:
        status = run_interruptibly(partial(retry_with_process_per_env, train, layers), on_signal)
        for run in runs:
            console.print(describe_end(run.result))
    return status


def run_join(address: str, layers: Sequence[Layer]) -> int:
    """Work as a guest of the head at `address`, until the head is done."""

    async def join() -> int:
        await start_guest(address, None, layers)
        return 0

    with open_console():
        return run_interruptibly(join)


def run_evaluate(source: Path, layers: Sequence[Layer], request: Request, *, as_json: bool) -> int:
    """Evaluate a checkpoint, and print each score and then a summary; or one JSON object alone."""
    numbers = count(1)

    def on_score(score: Score) -> None:
        if not as_json:
            ending = f" (crashed after {score.length:,} steps)" if score.crashed else ""
            reward = _decimal(score.episode_return)
            console.print_figures(f"Episode #{next(numbers)}: reward: {reward}{ending}")

    def on_progress(text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    async def evaluate() -> int:
        scores = await run_evaluation(
            source, layers, request, on_score=on_score, on_progress=on_progress
        )
        for line in [_as_json(scores)] if as_json else _summarize(scores, request):
            console.print_figures(line)
        return 0

    with open_console(is_result=True, debug=merge(layers).get("debug") is True) as console:
        return run_interruptibly(evaluate)


def run_serve(source: Path, layers: Sequence[Layer]) -> int:
    """Serve a checkpoint's policy until interrupted."""

    async def serve() -> int:
        async with start_server(source, layers) as server:
            console.print_figures(f"serving {server.checkpoint} on {Address(*server.address)}")
            await anyio.sleep_forever()
        return 0

    with open_console() as console:
        return run_interruptibly(serve)


def _as_json(scores: Scores) -> str:
    """Return the scores and their mean as JSON, without the fields that don't apply."""
    fields = {name: value for name, value in vars(scores).items() if value not in (None, {})}
    fields["mean_return"] = scores.mean_return if math.isfinite(scores.mean_return) else None
    return json.dumps(fields)


def _summarize(scores: Scores, request: Request) -> Iterator[str]:
    """Yield the lines that are printed at the end of an evaluation."""
    returns = scores.returns
    if not returns:
        yield f"No episode finished within {request.steps} steps."
    else:
        yield (
            f"Mean return: {_decimal(scores.mean_return)} (episodes {len(returns)}, "
            f"std {_decimal(pstdev(returns))}, min {_decimal(min(returns))}, "
            f"max {_decimal(max(returns))})"
        )
        if scores.crashed:
            yield (
                f"Crashed: {scores.crashed} of those {len(returns)}. Each counts what it had "
                "earned, or the worst finished return if that is lower."
            )
        if request.against:
            yield f"Wins {scores.wins}, draws {scores.draws}, losses {scores.losses}"
    statistics = describe_statistics(scores.statistics, len(scores.statistics))
    if statistics:
        yield statistics


def _decimal(value: float) -> str:
    """Round to eight significant digits, and write no exponent."""
    return np.format_float_positional(value, 8, fractional=False, trim="0")
