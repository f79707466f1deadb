"""Resolve the arguments of `open_sampler` and `open_pool`. See docs/agents.md."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio
from pydantic import Field

from asyncrl.config import limits, registry
from asyncrl.config.cluster_schema import MAX_ENVS
from asyncrl.config.layers import Layer, check, merge
from asyncrl.config.presets import env_preset, preset
from asyncrl.config.registry import Component
from asyncrl.config.resolve import Plan, count_workers, learn_schema
from asyncrl.config.schema import USUAL_ENVS, Settings
from asyncrl.data import AgentSpec
from asyncrl.data.seeds import derive_seed, seed_or_random
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError, suggest
from asyncrl.rollouts.sampler import SamplerSpec
from asyncrl.rollouts.user_policy import adopt_policy, settings_for
from asyncrl.wire import Service

_OF_A_RUN = {
    *("env", "env_config", "wrappers", "envs", "workers", "vectorize", "check_env"),
    *("seed", "deterministic", "device", "model", "faults"),
}


class SamplerSettings(Settings):
    envs: int = Field(USUAL_ENVS, ge=1, le=MAX_ENVS)
    policy: Any = None
    unroll: int = Field(64, ge=1, le=1 << 20)
    explore: bool = True
    keep_interrupted: bool = False


class PoolSettings(SamplerSettings):
    local: bool = False
    max_in_flight: int = Field(2, ge=1, le=1 << 10)


@dataclass(frozen=True)
class SamplingPlan(Plan):
    """`policy` holds what makes one from an `AgentSpec`, or None for random actions."""

    settings: SamplerSettings
    env: Component
    algorithm: Component | None

    def sampler(self, index: int, indices: range, service: Service) -> SamplerSpec:
        settings = self.settings
        repeats = settings.seed is not None and settings.vectorize == "sync"
        return SamplerSpec(
            index,
            indices,
            service,
            self.policy.value,
            self.agent(self.seed),
            settings.unroll,
            settings.explore,
            settings.keep_interrupted,
            lockstep=repeats or settings.deterministic,
            coupled=settings.is_vector,
        )

    async def fresh_weights(self, spaces: Spaces) -> dict[str, Array] | None:
        """Return those of an untrained learner, if `policy` named an algorithm."""
        if (algorithm := self.algorithm) is None:
            return None
        spec = self.agent(derive_seed(self.seed, "learner")).spec(spaces)
        if torch := sys.modules.get("torch"):  # The caller's own learner keeps its threads.
            spec = replace(spec, threads=torch.get_num_threads())
        return await anyio.to_thread.run_sync(lambda: dict(algorithm.value(spec).weights()))


async def plan_sampling(schema: type[SamplerSettings], given: dict[str, Any]) -> SamplingPlan:
    layers = [Layer("the arguments", given)]
    known = {*_OF_A_RUN, *(schema.model_fields.keys() - Settings.model_fields.keys())}
    known |= {"listen", "cluster"} if schema is PoolSettings else set()
    for key in merge(layers).keys() - known:
        hint = "Give the algorithm as policy=." if key == "algo" else suggest(key, known)
        raise UsageError(f"unknown setting '{key}' for sampling. {hint}")
    settings = check(schema, merge(layers), layers)
    env, policy, algorithm = registry.find_env(settings.env, stored=False), settings.policy, None
    layers[:0] = Layer("the preset", env_preset(env, given)), settings_for(policy)
    settings = check(schema, merge(layers), layers)
    if isinstance(policy, str) or (isinstance(policy, type) and hasattr(policy, "learn")):
        algorithm = await registry.load_algorithm(policy, stored=False)
        # The network is the one that `train` would begin with, so that its weights fit.
        usual = preset(env, algorithm, given).nested()
        layers.insert(0, Layer("the preset", {"model": usual.get("model")}))
        learn = learn_schema(algorithm)(**usual.get("learn", {}))
        settings = check(schema, merge(layers) | {"learn": learn.model_dump()}, layers)
        maker = registry.policy_of(algorithm).value
    else:
        maker = _maker(policy, is_copied=schema is PoolSettings)
    settings = registry.with_encoder(settings, stored=False)[0]
    recipe = registry.make_recipe(env, settings, registry.find_wrappers(settings, stored=False))
    seed = seed_or_random(settings.seed)
    workers = count_workers(settings)
    limits.check_unrolls(settings.envs, settings.unroll)
    finder = registry.LoadedLater(algorithm.value) if algorithm else None
    acting = Component(maker, "policy")
    return SamplingPlan(
        settings, seed, workers, recipe, acting, env, algorithm, find_algorithm=finder
    )


def _maker(policy: Any, *, is_copied: bool) -> Callable[[AgentSpec], Any] | None:
    if policy is None:
        return None
    if not hasattr(policy, "act"):
        raise UsageError(
            f"policy can't be {policy!r:.80}: it has no act method. Give a policy or its class, "
            "an algorithm's name, or what load_policy returns."
        )
    if not isinstance(policy, type):
        return partial(adopt_policy, policy, is_copied)
    try:
        inspect.signature(policy).bind("spec")
    except TypeError:
        raise UsageError(
            f"the class {policy.__name__} can't be called with an AgentSpec alone. Have its "
            "__init__ take one, or give an instance as policy=."
        ) from None
    return policy
