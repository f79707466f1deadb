"""Choose a trial's values with Optuna's tree-structured Parzen estimator, and prune trials.

The sweep's own record is the only state. A study is built from it for each draw.
"""

import logging
from collections.abc import Sequence
from statistics import median

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState, create_trial

from asyncrl.sweeps.record import Trial
from asyncrl.sweeps.space import Choices, Range, Space

_RANDOM_TRIALS = 8  # Before the estimator has enough to go by.
_LEAST_RIVALS = 4  # Trials that must have come as far, for one to be judged against them.
_UNJUDGED = 0.5  # The share of each run's milestones that says too little.


def draw(space: Space, trials: Sequence[Trial], *, sign: int, seed: int) -> dict[str, float]:
    """Return the draws of the next trial. `sign` is 1 if a higher score is better, or else -1."""
    distributions = {name: _distribution(dimension) for name, dimension in space.items()}
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=_RANDOM_TRIALS, multivariate=True, constant_liar=True, seed=seed % 2**32
    )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.WARNING)
    try:
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    study.add_trials([_for_study(trial, distributions, sign) for trial in trials])
    return dict(study.ask(distributions).params)


def is_behind(trial: Trial, trials: Sequence[Trial], *, milestones: int, sign: int) -> bool:
    """Say whether a trial's newest score is worse than the median of the others at that point.

    The point is the same milestone of the same seed. Each score is a mean over the seeds so far.
    """
    run = len(trial.curves) - 1
    passed = len(trial.curves[run])
    if passed <= _UNJUDGED * milestones:
        return False
    own = trial.score_at(run, passed - 1)
    scores = (other.score_at(run, passed - 1) for other in trials if other is not trial)
    rivals = [score for score in scores if score is not None]
    return own is not None and len(rivals) >= _LEAST_RIVALS and sign * own < sign * median(rivals)


def _distribution(dimension: Range | Choices) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(range(len(dimension.values)))
    if dimension.is_whole:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _for_study(trial: Trial, distributions: dict[str, BaseDistribution], sign: int) -> FrozenTrial:
    """Return a trial as Optuna takes it. Pruned ones rank by how far they came, then by score.

    A failed trial counts as one that was pruned at once. Optuna would otherwise ignore it, and so
    go on drawing values that fail.
    """
    params = {
        name: distribution.to_external_repr(trial.draws[name])
        for name, distribution in distributions.items()
    }
    if trial.state == "running":
        return create_trial(state=TrialState.RUNNING, params=params, distributions=distributions)
    if trial.state == "complete":
        return create_trial(value=sign * trial.score, params=params, distributions=distributions)
    progress = {}
    if trial.state == "pruned":
        progress[sum(map(len, trial.curves))] = sign * trial.score
    return create_trial(
        state=TrialState.PRUNED,
        params=params,
        distributions=distributions,
        intermediate_values=progress,
    )
