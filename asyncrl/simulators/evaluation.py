"""Evaluate a checkpoint on the simulators that call in, for a run that has no env."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from asyncrl.actors import Actor
from asyncrl.concurrency import open_tasks
from asyncrl.config.layers import Layer, check, merge, overriding
from asyncrl.config.schema import Settings
from asyncrl.data.scores import Score
from asyncrl.deploy.clients import Clients
from asyncrl.deploy.spec import TO_DEPLOY, SessionSettings, resolve_session
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.batching import Batching
from asyncrl.rollouts.evaluate import DEFAULT_EPISODES, Request
from asyncrl.rollouts.evaluator import Scores
from asyncrl.simulators.control import as_scores
from asyncrl.simulators.episodes import Episodes, Tally
from asyncrl.simulators.listener import listen_for_simulators
from asyncrl.simulators.messages import Trial
from asyncrl.simulators.trials import TrialPlayer
from asyncrl.stats.faults import FaultLog
from asyncrl.storage import checkpoints
from asyncrl.storage.layout import ADDRESS, BEST, SIMULATORS
from asyncrl.storage.load_policy import open_policy

log = logging.getLogger("asyncrl")


async def evaluate_on_simulators(
    path: Path,
    stored: dict[str, Any],
    given: Sequence[Layer],
    request: Request,
    on_score: Callable[[Score], None],
) -> Scores:
    """Listen where the run did, and score the first episodes that simulators begin.

    `path` is the checkpoint's, and `stored` its settings.
    """
    for name in ("steps", "against", "out", "video"):
        if getattr(request, name) is not None:
            raise UsageError(
                f"{name} needs an env, and this run has only simulators. Leave it out."
            )
    layers = [Layer("the checkpoint", stored), *given]
    settings = check(Settings, merge(layers), layers)
    needed = (*TO_DEPLOY, "simulators.listen")
    policy = open_policy(path, needed, overriding(given), seed=settings.seed, trust=settings.trust)
    session = resolve_session(policy, SessionSettings(trust=settings.trust))
    trial = Trial(
        dict(policy.weights),
        explore=settings.eval.explore if request.explore is None else request.explore,
        max_steps=settings.eval.max_steps,
        episodes=int(request.episodes or DEFAULT_EPISODES),
        waits=True,
    )

    streams = settings.simulators.clients
    trials = TrialPlayer(lambda: policy, policy.action_space, Batching(), streams=streams)
    episodes = Episodes(None, trials, Tally())
    clients = Clients(capacity=streams, on_fault=FaultLog().add)
    clients.start(session, episodes)
    run = checkpoints.run_of(path)
    run = run.parent if run.name == BEST else run
    # The run may be training still, and its clients must go on finding it.
    publishes = not (run / SIMULATORS / ADDRESS).exists()
    with (
        listen_for_simulators(settings.simulators, run, publishes=publishes) as own,
        own.socket() as listening,
    ):
        log.info("waiting for simulators to call %s", own.address)
        async with open_tasks() as tasks:
            tasks.start_soon(trials.act_forever, Actor("the policy", 0))
            tasks.start_soon(episodes.watch_for_silence, settings.faults.timeouts["step"])
            tasks.start_soon(clients.serve, listening, own.credentials())
            result = await episodes.play(trial)
            tasks.cancel_scope.cancel()
    if len(result.returns) < trial.episodes:
        raise RunFailed("the simulators' episodes outlast eval.max_steps. Raise that, or end them.")
    for value, length, crashed in zip(result.returns, result.lengths, result.crashed, strict=True):
        on_score(Score(0, value, length, crashed=crashed))
    return as_scores(result)
