"""Take a policy that the user built, where one would be built from its class."""

from collections.abc import Mapping
from typing import Any

import gymnasium

from asyncrl.config.layers import Layer
from asyncrl.data import AgentSpec
from asyncrl.data.spaces import has_mask
from asyncrl.data.trees import Array
from asyncrl.envs.masks import count_options, space_with_mask
from asyncrl.envs.wrapper_statistics import as_assignment
from asyncrl.errors import UsageError
from asyncrl.nets.uniform import RandomPolicy
from asyncrl.roles.env_rpc import Assignments
from asyncrl.storage.load_policy import TrainedPolicy


def adopt_policy(policy: Any, is_copied: bool, spec: AgentSpec) -> Any:
    """Return `policy`, if it suits the env. Each copy of a trained one gets its own seed."""
    if isinstance(policy, RandomPolicy) and _lacks_mask(policy, spec):
        policy = policy.observing(spec.observation_space)
    for name in ("observation_space", "action_space"):
        if (own := getattr(policy, name, None)) is not None and own != getattr(spec, name):
            raise UsageError(
                f"the policy's {name} is {own}, but the env's is {getattr(spec, name)}. "
                "Use the env, env_config and wrappers that it was made for."
            )
    return policy.reseeded(spec.seed) if is_copied and hasattr(policy, "reseeded") else policy


def _lacks_mask(policy: RandomPolicy, spec: AgentSpec) -> bool:
    masked = space_with_mask(policy.observation_space, count_options(spec.action_space) or 1)
    return masked == spec.observation_space != policy.observation_space


def settings_for(policy: Any) -> Layer:
    """Return the settings with which envs give the observations that a policy object expects."""
    if isinstance(policy, TrainedPolicy):
        return Layer("the policy's run", {"model.mask": policy.settings["model"]["mask"]})
    space = getattr(policy, "observation_space", None)
    is_unmasked = isinstance(space, gymnasium.Space) and not has_mask(space)
    if is_unmasked and not isinstance(policy, RandomPolicy):
        return Layer("the policy's observation_space", {"model.mask": False})
    return Layer("the policy", {})


def assignments_for(policy: Any) -> Assignments:
    """Return what to set in envs, so that their wrappers are as a trained policy knew them."""
    return as_assignment(policy.wrapper_statistics if isinstance(policy, TrainedPolicy) else {})


def check_policy(policy: Any) -> Any:
    """Return `policy`, which must be an object that can act."""
    if isinstance(policy, type) or not hasattr(policy, "act"):
        raise UsageError(
            f"policy can't be {policy!r:.80}. Give an object with an act method, such as what "
            "load_policy returns, or the path of a run or a checkpoint."
        )
    return policy


class UserPolicy:
    """A user's object, for an inference server. It keeps its own weights until given others."""

    def __init__(self, policy: Any, spec: AgentSpec) -> None:
        self._policy = policy = adopt_policy(policy, False, spec)
        self.act = policy.act
        self.initial_state = getattr(policy, "initial_state", lambda count: ())

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        if weights and not hasattr(self._policy, "set_weights"):
            raise UsageError("this policy has no set_weights method, so give it no weights.")
        if weights:
            self._policy.set_weights(weights)
