"""Turn the arguments of `open_sampler` and `open_pool` into specs. docs/agents.md lists them."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import anyio
from pydantic import Field

from asyncrl.algorithms.joint_learner import JointLearner
from asyncrl.config import limits, registry
from asyncrl.config.cluster_schema import MAX_ENVS
from asyncrl.config.layers import Layer, SettingLayers, merge
from asyncrl.config.registry import Component
from asyncrl.config.resolve import find_env, resolve
from asyncrl.config.schema import USUAL_ENVS, Settings
from asyncrl.config.specs import RunSpec
from asyncrl.data.joint import is_joint
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError, suggest
from asyncrl.roles.messages import FromWorker, ToWorker
from asyncrl.rollouts.sampler import SamplerSpec
from asyncrl.rollouts.sampler_policy import with_default_policy_map
from asyncrl.rollouts.user_policy import policy_factory, settings_for
from asyncrl.wire import Service

# The settings of a training run that a sampler takes too.
_OF_A_RUN = {
    *("env", "env_config", "wrappers", "envs", "workers", "vectorize", "check_env"),
    *("seed", "deterministic", "device", "model", "faults", "reset_options", "debug"),
}


class SamplerSettings(Settings):
    """The settings of `open_sampler`: those in `_OF_A_RUN`, and these."""

    envs: int = Field(USUAL_ENVS, ge=1, le=MAX_ENVS)
    policy: Any = None
    unroll: int = Field(64, ge=1, le=1 << 20)
    explore: bool = True
    keep_interrupted: bool = False


class PoolSettings(SamplerSettings):
    """The settings of `open_pool`: a sampler's, `listen`, `cluster`, and these."""

    local: bool = False
    max_in_flight: int = Field(2, ge=1, le=1 << 10)


Schema = TypeVar("Schema", bound=SamplerSettings)


async def resolve_sampling(schema: type[Schema], arguments: dict[str, Any]) -> RunSpec[Schema]:
    """Return the spec of a sampler or a pool."""
    given = [Layer("the arguments", arguments)]
    values = merge(given)
    _refuse_unknown_settings(schema, values)

    policy = values.get("policy")
    layers = SettingLayers(given=given, suggested=[settings_for(policy)])
    env = find_env(layers)
    if isinstance(policy, str) or (isinstance(policy, type) and hasattr(policy, "learn")):
        algorithm = await registry.load_algorithm(policy, stored=False)
        # The network is the one that `train` would begin with, so that its weights fit.
        sections = "model", "learn"
        spec = resolve(layers, schema, env=env, algorithm=algorithm, preset_sections=sections)
    else:
        factory = policy_factory(policy, is_copied=schema is PoolSettings)
        spec = resolve(layers, schema, env=env, policy=Component(factory, "policy"))
    limits.check_unrolls(spec.settings.envs, spec.settings.unroll)
    return spec


def sampler_spec(
    spec: RunSpec[SamplerSettings],
    index: int,
    indices: range,
    service: Service[FromWorker, ToWorker],
) -> SamplerSpec:
    """Return the spec of the sampler `index`, which acts on `service` for the envs `indices`."""
    settings = spec.settings
    repeats = settings.seed is not None and settings.vectorize == "sync"
    return SamplerSpec(
        index=index,
        indices=indices,
        service=service,
        policy=spec.policy.value,
        agent=spec.agent(spec.seed),
        unroll=settings.unroll,
        explore=settings.explore,
        keep_interrupted=settings.keep_interrupted,
        lockstep=repeats or settings.deterministic,
        coupled=settings.is_vector,
    )


async def fresh_weights(spec: RunSpec, spaces: Spaces) -> dict[str, Array] | None:
    """Return the weights of an untrained learner, if `policy` named an algorithm."""
    algorithm = spec.algorithm
    if algorithm is None:
        return None
    agent = replace(spec.agent(derive_seed(spec.seed, "learner")), engine="torch")
    torch = sys.modules.get("torch")
    if torch:  # The caller's own learner keeps its threads.
        agent = replace(agent, threads=torch.get_num_threads())

    def build_weights() -> dict[str, Array]:
        if is_joint(spaces.observation):
            return JointLearner(algorithm.value, agent, with_default_policy_map(spaces)).weights()
        return dict(algorithm.value(agent.spec(spaces)).weights())

    return await anyio.to_thread.run_sync(build_weights)


def _refuse_unknown_settings(schema: type[SamplerSettings], keys: Iterable[str]) -> None:
    """Refuse the settings that only training uses, as well as those that nothing does."""
    known = _OF_A_RUN | (schema.model_fields.keys() - Settings.model_fields.keys())
    if schema is PoolSettings:
        known |= {"listen", "cluster"}
    for key in keys:
        if key not in known:
            hint = "Give the algorithm as policy=." if key == "algo" else suggest(key, known)
            raise UsageError(f"unknown setting '{key}' for sampling. {hint}")
