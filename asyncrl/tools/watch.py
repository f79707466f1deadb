"""`watch`: keep the statistics of an env that you step in a loop of your own."""

from collections.abc import Callable
from typing import Any

import gymnasium

from asyncrl.config.layers import Layer, check, merge
from asyncrl.config.monitoring import resolve_watch
from asyncrl.config.schema import WatchSettings
from asyncrl.envs.proxy_wrappers import has_many_agents, layers_of
from asyncrl.envs.watch import Watched
from asyncrl.errors import UsageError
from asyncrl.stats.journal import Journal, StepLog


def watch(env: Any, *, on_step: Callable[[StepLog], object] | None = None, **settings: Any) -> Any:
    """Return `env` with a `journal`, for you to step. Its wrappers are watched too.

    `settings` are `statistics`, `monitor` and `record`. `on_step` gets a log of each base step.
    """
    layers = [Layer("the arguments", settings)]
    spec = resolve_watch(check(WatchSettings, merge(layers), layers))
    if spec.record and has_many_agents(env):
        raise UsageError("watch records one agent. For many, give record to train or evaluate.")
    _check_watchable(env)
    journal = Journal(spec.declared or {}, on_step=on_step)
    attached = spec.attach(env, journal)
    return Watched(env, attached, journal) if isinstance(env, gymnasium.Env) else attached


def _check_watchable(env: Any) -> None:
    """Refuse anything but a single env whose resets can be seen."""
    if isinstance(env, gymnasium.vector.VectorEnv) or not hasattr(env, "step"):
        raise UsageError(f"can't watch {env!r:.80}. Give one env, as from gymnasium.make.")
    if any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in layers_of(env)):
        raise UsageError("Autoreset hides where episodes begin. Put it around what watch gives.")
