"""Build a run's learner, and give it what a saved model has learned."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from asyncrl.algorithms.off_policy import OffPolicyLearner
from asyncrl.algorithms.on_policy import OnPolicyLearner
from asyncrl.config.specs import TrainingSpec
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Space, Spaces
from asyncrl.data.trees import Array
from asyncrl.importing.networks import Dense, Networks, Parameters
from asyncrl.importing.spaces import input_order
from asyncrl.importing.vec_normalize import Normalization
from asyncrl.nets.optimizer import FlatAdam
from asyncrl.roles.messages import Snapshot

# Statistics of this many values never move, so the networks keep the units that they learned in.
_FROZEN_COUNT = 1 << 50


def make_snapshot(
    spec: TrainingSpec,
    parameters: Parameters,
    normalization: Normalization,
    *,
    saved: Spaces,
    env: Spaces,
) -> Snapshot:
    """Return the state of a learner that has the model's parameters and normalisation."""
    agent = replace(
        spec.agent(derive_seed(spec.seed, "learner")),
        device="cpu",
        engine="torch",
        threads=torch.get_num_threads(),  # The caller's torch keeps its threads.
    )
    learner = spec.algorithm.value(agent.spec(env))

    order = input_order(saved.observation, env.observation)
    gain = np.ones(len(order))
    statistics = normalization.observations
    if statistics:
        gain = statistics.gain[order]
        learner.inputs.moments.load(_frozen(statistics.mean[order], statistics.variance[order]))
    return_variance = np.array(normalization.return_variance or 1.0)
    learner.scale_rewards.moments.load(_frozen(np.zeros(()), return_variance))

    squares = parameters.second_moments
    parameters = replace(
        parameters,
        networks=_with_inputs(parameters.networks, order, gain),
        targets=_with_inputs(parameters.targets, order, gain),
        second_moments=_with_inputs(squares, order, gain**-2) if squares else None,
    )
    if isinstance(learner, OnPolicyLearner):
        _load_on_policy(learner, parameters, env.action)
    else:
        _load_off_policy(learner, parameters)
    return Snapshot(learner.weights(), learner.save())


def _load_on_policy(learner: OnPolicyLearner, parameters: Parameters, action: Space) -> None:
    state = _as_actor_critic(parameters.networks)
    if isinstance(action, spaces.Box):  # Our Gaussian's mean counts from a point within the bounds.
        state["action.bias"] = state["action.bias"] - np.clip(0, action.low, action.high).ravel()
    learner.load_modules(state)
    if parameters.second_moments:
        squares = _as_actor_critic(parameters.second_moments)
        _load_adam(learner.optimizer, learner.network, squares, "", parameters.adam_steps)


def _load_off_policy(learner: OffPolicyLearner, parameters: Parameters) -> None:
    built = learner.save_modules()  # SAC's temperature stays as `learn.alpha` has made it.
    learner.load_modules(built | _as_ensembles(parameters.targets))
    for target in learner.targets.values():
        target.polyak_update(1.0)
    learner.load_modules(built | _as_ensembles(parameters.networks))
    learner.updates = parameters.updates  # With none, it would act at random in the warm-up.
    if parameters.second_moments:
        squares = _as_ensembles(parameters.second_moments)
        for name in learner.network_attributes:
            network = learner.networks[name]
            _load_adam(learner.optimizers[name], network, squares, name, parameters.adam_steps)


def _load_adam(
    optimizer: FlatAdam, network: nn.Module, squares: Mapping[str, Array], prefix: str, steps: float
) -> None:
    flat = np.concatenate([squares[name].ravel() for name, _ in network.named_parameters(prefix)])
    optimizer.load(optimizer.save() | {"second_moment": flat, "steps": np.array(steps)})


def _frozen(mean: Array, variance: Array) -> dict[str, Any]:
    return {"count": _FROZEN_COUNT, "mean": mean, "variance": variance}


def _with_inputs(networks: Networks, order: Array, gain: Array) -> Networks:
    """Reorder and scale the columns by which each first layer reads the observation."""

    def adapt(layers: list[Dense]) -> list[Dense]:
        first, *rest = layers
        weight = first.weight.copy()
        weight[:, : len(order)] = first.weight[:, order] * gain
        return [Dense(weight, first.bias), *rest]

    critics = [adapt(critic) for critic in networks.critics]
    return replace(networks, actor=adapt(networks.actor), critics=critics)


def _as_actor_critic(networks: Networks) -> dict[str, Array]:
    """Name the tensors as an `ActorCritic` does."""
    [critic] = networks.critics
    layers = {"action": networks.actor[-1], "value": critic[-1]}
    layers |= {f"actor.{number}": layer for number, layer in enumerate(networks.actor[:-1])}
    layers |= {f"critic.{number}": layer for number, layer in enumerate(critic[:-1])}
    state = {"log_std": networks.log_std}
    for name, layer in layers.items():
        state[f"{name}.weight"] = layer.weight
        state[f"{name}.bias"] = layer.bias
    return state


def _as_ensembles(networks: Networks) -> dict[str, Array]:
    """Name and stack the tensors as the `Ensemble`s of an off-policy learner do."""
    ensembles = {"q": [networks.actor]}
    if networks.critics:
        ensembles = {"actor": [networks.actor], "critics": networks.critics}
    state = {}
    for name, members in ensembles.items():
        for number, layers in enumerate(zip(*members, strict=True)):
            state[f"{name}.weight{number}"] = np.stack([layer.weight.T for layer in layers])
            state[f"{name}.bias{number}"] = np.stack([layer.bias[None] for layer in layers])
    return state
