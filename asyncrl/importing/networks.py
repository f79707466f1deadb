"""Sort a saved model's tensors into its networks, their targets, and its optimisers' state."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, pairwise, takewhile

import numpy as np
from gymnasium import spaces

from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.importing.pickles import Call, items_of
from asyncrl.importing.saved_model import SavedModel

_MAX_STEPS = 1 << 50
# Each optimiser's file, and how the names of the tensors that it trains begin.
_OPTIMIZERS = {
    "ppo": {"policy": ""},
    "dqn": {"policy": "q_net."},
    "sac": {"actor": "actor.", "critic": "critic."},
    "td3": {"actor": "actor.", "critic": "critic."},
}


@dataclass(frozen=True)
class Dense:
    """One dense layer."""

    weight: Array  # [outputs, inputs]
    bias: Array  # [outputs]


@dataclass(frozen=True)
class Networks:
    """A model's networks, each as its layers from the inputs to the outputs."""

    actor: list[Dense]
    """The one that acts. For DQN, that is the Q-network."""
    critics: list[list[Dense]]
    """Off-policy, each reads the observation and then the action, from -1 to 1, as ours do."""
    log_std: Array
    """PPO's, for a Box. Otherwise it is empty."""


@dataclass(frozen=True)
class Parameters:
    """All that a model has learned."""

    networks: Networks
    targets: Networks
    """A network that has no target stands for its own."""
    second_moments: Networks | None
    """Adam's mean squares of the gradients, if it has any. They keep the first steps small."""
    adam_steps: float
    updates: int


def read_parameters(model: SavedModel, saved: Spaces) -> Parameters:
    """Sort the model's tensors into networks. Refuse it if they are not plain dense layers."""
    unread = dict(model.tensors)
    networks = _take_networks(model.algorithm, unread)
    targets = {name: unread.pop(name) for name in model.tensors if "_target." in name}
    if unread:
        raise model.unsupported(f"it has more than dense layers in a row, such as '{min(unread)}'")
    _check_shapes(model.algorithm, networks, saved)
    renamed = {name.replace("_target.", "."): tensor for name, tensor in targets.items()}
    if not _have_shapes_of(renamed, model.tensors):
        raise ValueError("a target network differs in shape from its network")

    second_moments, adam_steps = _read_adam(model)
    return Parameters(
        networks=networks,
        targets=_take_networks(model.algorithm, model.tensors | renamed),
        second_moments=_take_networks(model.algorithm, second_moments) if adam_steps else None,
        adam_steps=adam_steps,
        updates=min(max(int(model.number("_n_updates", 0)), 0), _MAX_STEPS),
    )


def hidden_sizes(layers: list[Dense]) -> list[int]:
    """Return the width of each layer but the last."""
    return [len(layer.bias) for layer in layers[:-1]]


def _take_networks(algorithm: str, tensors: dict[str, Array]) -> Networks:
    """Remove the tensors of the algorithm's networks from `tensors`, and return those networks."""

    def layer(name: str) -> Dense:
        return Dense(tensors.pop(f"{name}.weight"), tensors.pop(f"{name}.bias"))

    def sequence(name: str) -> list[Dense]:
        names = (f"{name}.{index}" for index in count(0, 2))  # Activations have the odd numbers.
        return [layer(x) for x in takewhile(lambda x: f"{x}.weight" in tensors, names)]

    no_log_std = np.zeros(0, np.float32)
    if algorithm == "ppo":
        actor = [*sequence("mlp_extractor.policy_net"), layer("action_net")]
        critic = [*sequence("mlp_extractor.value_net"), layer("value_net")]
        return Networks(actor, [critic], tensors.pop("log_std", no_log_std))
    if algorithm == "dqn":
        return Networks(sequence("q_net.q_net"), [], no_log_std)
    if algorithm == "sac":
        mean, log_std = layer("actor.mu"), layer("actor.log_std")
        both = Dense(np.vstack([mean.weight, log_std.weight]), np.hstack([mean.bias, log_std.bias]))
        actor = [*sequence("actor.latent_pi"), both]
    else:
        actor = sequence("actor.mu")
    critics = list(takewhile(bool, (sequence(f"critic.qf{index}") for index in count())))
    return Networks(actor, critics, no_log_std)


def _check_shapes(algorithm: str, networks: Networks, saved: Spaces) -> None:
    """Raise `ValueError` unless the layers lead from the observations to actions and values."""
    inputs = spaces.flatdim(saved.observation)
    actions = spaces.flatdim(saved.action)
    outputs = 2 * actions if algorithm == "sac" else actions
    _check_sizes(networks.actor, [inputs, *hidden_sizes(networks.actor), outputs])
    if algorithm != "dqn" and not networks.critics:
        raise ValueError("it has no critic")
    critic_inputs = inputs if algorithm == "ppo" else inputs + actions
    for critic in networks.critics:
        _check_sizes(critic, [critic_inputs, *hidden_sizes(networks.critics[0]), 1])
    is_gaussian = algorithm == "ppo" and isinstance(saved.action, spaces.Box)
    if networks.log_std.shape != (actions if is_gaussian else 0,):
        raise ValueError("its log_std doesn't fit its actions")


def _check_sizes(layers: list[Dense], sizes: list[int]) -> None:
    shapes = [((fan_out, fan_in), (fan_out,)) for fan_in, fan_out in pairwise(sizes)]
    if shapes != [(layer.weight.shape, layer.bias.shape) for layer in layers]:
        raise ValueError("its layers don't fit one another and its spaces")


def _have_shapes_of(tensors: Mapping[str, Array], others: Mapping[str, Array]) -> bool:
    return all(name in others and x.shape == others[name].shape for name, x in tensors.items())


def _read_adam(model: SavedModel) -> tuple[dict[str, Array], float]:
    """Return Adam's second moments by their parameters' names, and its steps; 0 if it has none."""
    moments: dict[str, Array] = {}
    steps = 0.0
    for optimizer, prefix in _OPTIMIZERS[model.algorithm].items():
        member = f"{optimizer}.optimizer.pth"
        if not model.has_member(member):
            return {}, 0
        file = model.open_member(member)
        states = items_of(file.contents["state"])
        names = [name for name in model.tensors if name.startswith(prefix)]
        for index, name in enumerate(names):
            state = states.get(index, {})
            if "exp_avg_sq" not in state:
                return {}, 0
            moments[name] = file.tensor(state["exp_avg_sq"])
            step = state["step"]
            steps = float(file.tensor(step).item() if isinstance(step, Call) else step)
    are_usable = all(np.isfinite(x).all() and x.min() >= 0 for x in moments.values())
    if not (are_usable and _have_shapes_of(moments, model.tensors) and 0 < steps < _MAX_STEPS):
        return {}, 0
    return moments, steps
