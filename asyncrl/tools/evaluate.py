"""`evaluate`: play a checkpoint on its env, or on the simulators that call in if it has none."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from asyncrl.config.layers import Layer, SettingLayers
from asyncrl.data.scores import Score
from asyncrl.rollouts.evaluate import Request, evaluate_on_envs, open_checkpoint
from asyncrl.rollouts.evaluator import Scores
from asyncrl.simulators.evaluation import evaluate_on_simulators

log = logging.getLogger("asyncrl")


async def evaluate(
    checkpoint: str | os.PathLike[str] | Any,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    explore: bool | None = None,
    against: str | os.PathLike[str] | type | None = None,
    out: str | os.PathLike[str] | None = None,
    video: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Scores:
    """Play `episodes` episodes (by default 10), or `steps` steps of one env if those end sooner.

    `checkpoint` is a run's folder or one of its checkpoints; or a policy object, which needs an
    `env` unless it came from `load_policy`. Actions are greedy unless `explore`, or the run stored
    that. `against` is "random", another checkpoint or a scripted class; `out` a folder for the
    episodes, and `video` a file for a video of them. `settings` override the run's.
    """
    request = Request(
        episodes=episodes, steps=steps, explore=explore, against=against, out=out, video=video
    )
    return await run_evaluation(checkpoint, [Layer("the arguments", settings)], request)


async def run_evaluation(
    source: str | os.PathLike[str] | Any,
    given: Sequence[Layer],
    request: Request,
    *,
    on_score: Callable[[Score], None] = lambda score: None,
    on_progress: Callable[[str], None] = log.info,
) -> Scores:
    """Do what `evaluate` does, for settings in layers. `on_score` gets each score, in order."""
    if not isinstance(source, str | os.PathLike):
        return await evaluate_on_envs(source, given, request, on_score, on_progress)
    path, checkpoint = open_checkpoint(source, given)
    layers = SettingLayers(given=given, stored=Layer("the checkpoint", checkpoint.settings))
    is_asked_for = SettingLayers(given=given).value("simulators.listen") is not None
    if is_asked_for or (layers.value("simulators.listen") and layers.value("env") is None):
        return await evaluate_on_simulators(path, checkpoint, given, request, on_score)
    return await evaluate_on_envs(checkpoint, given, request, on_score, on_progress)
