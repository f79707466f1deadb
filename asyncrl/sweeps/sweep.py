"""`sweep`: search for better settings, and confirm the best on seeds that the search never saw."""

import json
import logging
import math
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import anyio
import numpy as np

from asyncrl.concurrency import open_tasks
from asyncrl.config import names
from asyncrl.config.layers import Layer
from asyncrl.config.sources import read_config, write_config
from asyncrl.data.seeds import derive_seed
from asyncrl.errors import RunFailed, UsageError, import_extra
from asyncrl.files import create_file, replace_file, unused_name
from asyncrl.stats.metrics import EVAL, Row
from asyncrl.storage.folder import is_live
from asyncrl.storage.layout import FAULTS, metric_lines
from asyncrl.sweeps.plan import Plan, make_plan
from asyncrl.sweeps.processes import CpuShare
from asyncrl.sweeps.record import TRIALS, Record, Trial, open_record
from asyncrl.sweeps.runner import Runner, Watcher, open_runner, read_status
from asyncrl.sweeps.seeds import folder_of

log = logging.getLogger("asyncrl")

BEST = "best.yaml"
DEFAULTS = "defaults"
_FINALS = "finals"
_FAILURES_TO_GIVE_UP = 6  # If no run at all has worked.
_FIRST_FINAL_SEED = 100  # Counted from the sweep's own. It is past any trial's.
_MOST_FIRST_SEED = 1 << 31


@dataclass(frozen=True)
class Finalist:
    """One of the best trials, or the defaults, with its scores on the fresh seeds."""

    name: str
    values: dict[str, Any]
    """Of the searched settings. The defaults have none."""
    scores: list[float]
    """Those of the runs that finished."""
    failures: int
    area: float
    """The mean of its scores throughout training, which breaks a tie."""

    @property
    def mean(self) -> float:
        return fmean(self.scores) if self.scores else math.nan


@dataclass(frozen=True)
class SweepResult:
    """How a sweep ended. If it met its `time_limit` first, it has no `best` and no `finalists`."""

    dir: Path
    best: Path | None
    """The file of the winner's settings, which `train` takes as `config`."""
    finalists: list[Finalist]
    """The winner comes first."""


async def sweep(file: str | Path | None = None, **settings: Any) -> SweepResult:
    """Search for the settings that learn best, or resume that search. See docs/sweeps.md.

    The keyword arguments are laid over the `file`: ordinary settings, `search` and `sweep`. In a
    notebook, it prints each trial's result.
    """
    layers = [] if file is None else [read_config(file)]
    say = print if "ipykernel" in sys.modules else log.info
    return await run_sweep([*layers, Layer("the arguments", settings)], file, say=say)


async def run_sweep(
    given: Sequence[Layer],
    file: str | Path | None,
    *,
    say: Callable[[str], None],
    watch: Watcher | None = None,
) -> SweepResult:
    """Do what `sweep` does, for settings in layers. `say` gets the news; `watch` runs meanwhile."""
    began = anyio.current_time()
    import_extra("optuna", "sweep")
    is_named = file is not None and Path(file).name and not str(file).lstrip().startswith("{")
    plan = await make_plan(given, Path("runs", Path(file or "").stem if is_named else "sweep"))
    settings = plan.settings
    runs = max(settings.trials, (settings.leaders + 1) * settings.final_seeds)
    finalists: list[Finalist] = []
    with open_record(plan.folder, plan.identity(), plan.seed) as record:
        async with (
            open_runner(plan.spec, runs=runs, ray=plan.ray, parallel=settings.parallel) as runner,
            open_tasks() as helpers,
        ):
            if watch:
                helpers.start_soon(watch, runner)
            search = _Search(plan, record, runner, say)
            with anyio.CancelScope(deadline=began + (plan.time_limit or math.inf)):
                await search.run_trials()
                finalists = await search.run_finals()
            helpers.cancel_scope.cancel()
        best = _write_best(plan, finalists[0]) if finalists else None
    return SweepResult(plan.folder, best, finalists)


def describe_values(values: Mapping[str, Any]) -> str:
    """Return settings as `--set` would take them."""
    plain = names.storable(values).items()
    return " ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for name, value in plain
    )


class _Search:
    """One invocation of a sweep: its trials, and then its finals."""

    def __init__(
        self, plan: Plan, record: Record, runner: Runner, say: Callable[[str], None]
    ) -> None:
        self._plan = plan
        self._record = record
        self._runner = runner
        self._say = say
        self._evaluation = plan.spec.settings.eval
        self._sign = 1 if self._evaluation.goal == "max" else -1
        self._first_seed = record.seed % _MOST_FIRST_SEED
        if not any(trial.finished_runs for trial in record.trials):
            for trial in record.trials:  # Whatever made all fail may have been mended.
                trial.state = "running"
        self._unfinished = [trial for trial in record.trials if trial.state == "running"]

    async def run_trials(self) -> None:
        """Finish the trials that were under way, and add new ones until there are enough."""
        plan = self._plan
        done = len(self._record.trials) - len(self._unfinished)
        self._say(
            f"searching {', '.join(plan.space)}: {plan.settings.trials} trials"
            f"{f', of which {done} are done' if done else ''}, {len(self._runner.shares)} at a "
            f"time, by {self._evaluation.metric}, in {plan.folder}"
        )
        async with open_tasks() as tasks:
            for share in self._runner.shares:
                tasks.start_soon(self._keep_running_trials, share)

    async def run_finals(self) -> list[Finalist]:
        """Train the best trials' values and the defaults on fresh seeds. Return the best first."""
        settings = self._plan.settings
        complete = [trial for trial in self._record.trials if trial.state == "complete"]
        if not complete:
            raise RunFailed(
                f"no trial was completed. The last said: {self._record.trials[-1].error}"
            )
        complete.sort(key=lambda trial: (-self._sign * trial.score, -self._sign * trial.area))
        entries: dict[str, dict[str, Any]] = {DEFAULTS: {}}
        for trial in complete:
            if len(entries) <= settings.leaders and self._values(trial) not in entries.values():
                entries[f"trial-{trial.number}"] = self._values(trial)
        self._say(f"running {', '.join(entries)} on {settings.final_seeds} fresh seeds")
        first = self._first_seed + _FIRST_FINAL_SEED
        seeds = range(first, first + settings.final_seeds)
        waiting = iter([(name, seed) for seed in seeds for name in entries])
        curves: dict[str, list[list[float]]] = {name: [] for name in entries}

        async def work(share: CpuShare) -> None:
            for name, seed in waiting:
                folder = folder_of(self._plan.folder / _FINALS / name, seed)
                try:
                    await self._train(entries[name], seed, folder, share)
                    curves[name].append(self._read_curve(folder, is_finished=True))
                except (UsageError, RunFailed) as error:
                    self._say(f"{name} failed on seed {seed}: {error}")

        async with open_tasks() as tasks:
            for share in self._runner.shares:
                tasks.start_soon(work, share)
        if not any(curves.values()):
            raise RunFailed("every run on the fresh seeds failed. Their folders say why.")
        finalists = [
            Finalist(
                name=name,
                values=entries[name],
                scores=[curve[-1] for curve in own],
                failures=len(seeds) - len(own),
                area=float(np.mean(own)) if own else math.nan,
            )
            for name, own in curves.items()
        ]
        sign = self._sign
        return sorted(finalists, key=lambda f: (f.failures, -sign * f.mean, -sign * f.area))

    async def _keep_running_trials(self, share: CpuShare) -> None:
        trials = self._record.trials
        while trial := self._next_trial():
            try:
                await self._run_trial(trial, share)
            except (UsageError, RunFailed) as error:
                trial.state = "failed"
                trial.error = str(error)
            self._record.save(self._plan.folder)
            self._say(self._describe(trial))
            failures = sum(each.state == "failed" for each in trials)
            if failures >= _FAILURES_TO_GIVE_UP and not any(each.finished_runs for each in trials):
                raise RunFailed(f"the first {failures} trials all failed. The last: {trial.error}")

    def _next_trial(self) -> Trial | None:
        from asyncrl.sweeps.sampler import draw

        trials = self._record.trials
        if self._unfinished:
            return self._unfinished.pop(0)
        if len(trials) >= self._plan.settings.trials:
            return None
        number = len(trials) + 1
        seed = derive_seed(self._record.seed, "trial", number)
        draws = draw(self._plan.space, trials, sign=self._sign, seed=seed)
        trials.append(Trial(number=number, draws=draws))
        self._record.save(self._plan.folder)
        return trials[-1]

    async def _run_trial(self, trial: Trial, share: CpuShare) -> None:
        """Train a trial's seeds one after another, until it is complete or has been pruned."""
        seeds = self._plan.settings.seeds
        while trial.state == "running" and trial.finished_runs < seeds:
            await self._run_next_seed(trial, share)
        if trial.state == "running":
            trial.state = "complete"
        trial.error = None

    async def _run_next_seed(self, trial: Trial, share: CpuShare) -> None:
        run = trial.finished_runs
        seed = self._first_seed + run  # Every trial has the same, so that they meet the same luck.
        folder = folder_of(self._plan.folder / TRIALS / str(trial.number), seed)
        trial.curves[run:] = [[]]

        def should_stop(row: Row) -> bool:
            passed = len(trial.curves[run])
            is_due = passed + 1 < len(milestones) and self._position(row) >= milestones[passed]
            if is_due:
                trial.curves[run] = self._read_curve(folder, is_finished=False)
                self._prune_if_behind(trial)
            return trial.state == "pruned"

        milestones = self._plan.milestones
        await self._train(self._values(trial), seed, folder, share, should_stop)
        if trial.state == "pruned":
            return
        trial.curves[run] = self._read_curve(folder, is_finished=True)
        trial.finished_runs += 1
        if trial.finished_runs < self._plan.settings.seeds:
            self._prune_if_behind(trial)
        self._record.save(self._plan.folder)

    def _prune_if_behind(self, trial: Trial) -> None:
        from asyncrl.sweeps.sampler import is_behind

        milestones = len(self._plan.milestones)
        if self._plan.settings.prune and is_behind(
            trial, self._record.trials, milestones=milestones, sign=self._sign
        ):
            trial.state = "pruned"

    async def _train(
        self,
        values: Mapping[str, Any],
        seed: int,
        folder: Path,
        share: CpuShare,
        should_stop: Callable[[Row], bool] = lambda row: False,
    ) -> None:
        """See that a run has met its stop rule and been evaluated, unless it `should_stop`."""
        if self._is_finished(folder):
            return
        layers = self._plan.layers(values, seed)
        # A run that was stopped during its last evaluations has nothing left to train, and so would
        # never be scored. Usually its status shows that, and otherwise resuming it does.
        if self._has_met_rule(folder) and not is_live(folder):
            shutil.rmtree(folder)
        has_ended = await self._runner.train(layers, folder, share, should_stop)
        if has_ended and not self._is_finished(folder):
            shutil.rmtree(folder)
            await self._runner.train(layers, folder, share, should_stop)

    def _has_met_rule(self, folder: Path) -> bool:
        return read_status(folder).get("reason") in self._plan.spec.settings.limits

    def _is_finished(self, folder: Path) -> bool:
        """Say whether a run has met its stop rule, and its last weights have been evaluated."""
        return self._has_met_rule(folder) and bool(read_status(folder).get("last_evaluation"))

    def _position(self, row: Mapping[str, Any]) -> int:
        """Return the env steps that a row's score belongs to."""
        is_evaluated = self._evaluation.metric.startswith(EVAL)
        return int(row.get(f"{EVAL}env_steps" if is_evaluated else "env_steps") or 0)

    def _read_curve(self, folder: Path, *, is_finished: bool) -> list[float]:
        """Return a run's score at each milestone that it has passed.

        Evaluations fall a little after those, so scores are interpolated. A finished run has its
        last score at the last milestone, and at any that it stopped short of.
        """
        metric = self._evaluation.metric
        rows = list(metric_lines(folder).rows())
        scores = {self._position(row): row[metric] for row in rows if row.get(metric) is not None}
        if is_finished:
            is_scored = read_status(folder).get("last_evaluation") == "scored"
            if not (is_scored and rows and rows[-1].get(metric) is not None):
                raise RunFailed(f"its last weights got no {metric}. See {folder / FAULTS}.")
        steps = sorted(scores)
        values = [scores[step] for step in steps]
        *earlier, _ = self._plan.milestones
        passed = [each for each in earlier if is_finished or (steps and each <= steps[-1])]
        curve: list[float] = np.interp(passed, steps, values).tolist() if passed else []
        return [*curve, values[-1]] if is_finished else curve

    def _values(self, trial: Trial) -> dict[str, Any]:
        return {name: own.value(trial.draws[name]) for name, own in self._plan.space.items()}

    def _describe(self, trial: Trial) -> str:
        trials = self._record.trials
        done = sum(each.state != "running" for each in trials)
        start = f"[{done}/{max(self._plan.settings.trials, len(trials))}] trial {trial.number}"
        values = describe_values(self._values(trial))
        if trial.state == "failed":
            return f"{start} failed with {values}: {trial.error}"
        verb = "scored" if trial.state == "complete" else "was pruned at"
        return f"{start} {verb} {trial.score:,.4g} with {values}"


def _write_best(plan: Plan, winner: Finalist) -> Path:
    """Write the winner's settings. If the file there has others, it is kept under another name."""
    config = plan.config(winner.values)
    lines = [f"# The settings of {winner.name}, the winner of this sweep."]
    for name in _remove_unnamed(config):
        lines.append(f"# Give {name!r} again: it holds an object that has no name.")
    text = "".join(f"{line}\n" for line in lines).encode() + write_config(config)
    file = plan.folder / BEST
    with suppress(FileNotFoundError):
        if (old := file.read_bytes()) != text:
            create_file(unused_name(file), old)
    replace_file(file, text)
    return file


def _remove_unnamed(section: dict[Any, Any], prefix: str = "") -> list[str]:
    """Remove the settings that can't be written in a file, and return their dotted names."""
    removed = []
    for key, value in list(section.items()):
        if isinstance(value, dict) and not names.has_unnamed(list(value)):
            removed += _remove_unnamed(value, f"{prefix}{key}.")
        elif names.has_unnamed(value):
            removed.append(f"{prefix}{key}")
            del section[key]
    return removed
