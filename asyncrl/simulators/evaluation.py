"""Evaluate a checkpoint on the simulators that call in, for a run that has no env."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from asyncrl.actors import Actor
from asyncrl.concurrency import open_tasks
from asyncrl.config.layers import Layer, check, merge, overriding
from asyncrl.config.schema import Settings
from asyncrl.data.scores import Score
from asyncrl.deploy.clients import Clients
from asyncrl.deploy.spec import TO_DEPLOY, SessionSettings, resolve_session
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.batching import Batching
from asyncrl.rollouts.evaluate import DEFAULT_EPISODES, Request, settings_for_evaluation
from asyncrl.rollouts.evaluator import Scores
from asyncrl.simulators.control import as_scores
from asyncrl.simulators.episodes import Episodes, Tally
from asyncrl.simulators.listener import listen_for_simulators
from asyncrl.simulators.messages import Trial
from asyncrl.simulators.trials import TrialPlayer
from asyncrl.stats.faults import FaultLog
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.layout import ADDRESS, BEST, SIMULATORS
from asyncrl.storage.load_policy import open_policy
from asyncrl.storage.trust import is_trusted_by

log = logging.getLogger("asyncrl")


async def evaluate_on_simulators(
    path: Path,
    checkpoint: Checkpoint,
    given: Sequence[Layer],
    request: Request,
    on_score: Callable[[Score], None],
) -> Scores:
    """Listen where the run did, and score the first episodes that simulators begin.

    `path` is where the checkpoint is.
    """
    for name in ("steps", "against", "out", "video"):
        if getattr(request, name) is not None:
            raise UsageError(
                f"{name} needs an env, and this run has only simulators. Leave it out."
            )
    layers = [settings_for_evaluation(checkpoint), *given]
    settings = check(Settings, merge(layers), layers)
    needed = (*TO_DEPLOY, "simulators.listen")
    trust = is_trusted_by(given)
    policy = open_policy(path, needed, overriding(given), seed=settings.seed, trust=trust)
    session = resolve_session(policy, SessionSettings(trust=trust))
    trial = Trial(
        dict(policy.weights),
        explore=settings.eval.explore if request.explore is None else request.explore,
        max_steps=settings.eval.max_steps,
        episodes=int(request.episodes or DEFAULT_EPISODES),
        is_urgent=False,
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
        raise RunFailed("the simulators' episodes don't end. End them, or raise eval.max_steps.")
    for value, length, crashed in zip(result.returns, result.lengths, result.crashed, strict=True):
        on_score(Score(0, value, length, crashed=crashed))
    return as_scores(result)
