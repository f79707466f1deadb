"""Check what a user gives as `policy`, and find the settings and env attributes that it needs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from asyncrl.config.layers import Layer
from asyncrl.data import AgentSpec
from asyncrl.data.spaces import has_mask
from asyncrl.data.trees import Array, Tree
from asyncrl.envs.wrapper_statistics import as_assignment
from asyncrl.errors import UsageError
from asyncrl.nets.uniform import RandomPolicy
from asyncrl.roles.env_rpc import Assignments
from asyncrl.rollouts.sampler_policy import PolicyObject, initial_state
from asyncrl.storage.load_policy import TrainedPolicy


class UserPolicy:
    """A user's object as a whole `Policy`, for evaluation. It keeps its weights until given any."""

    def __init__(self, policy: Any, spec: AgentSpec) -> None:
        self._policy = PolicyObject(policy)(spec)
        self.act = self._policy.act

    def initial_state(self, count: int) -> Tree:
        return initial_state(self._policy, count)

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        if not weights:
            return
        if not hasattr(self._policy, "set_weights"):
            raise UsageError("this policy has no set_weights method, so give it no weights.")
        self._policy.set_weights(weights)


def check_policy(policy: Any) -> Any:
    """Return `policy`, or raise `UsageError` if it is not an object that can act."""
    if isinstance(policy, type) or not hasattr(policy, "act"):
        raise UsageError(
            f"policy can't be {policy!r:.80}. Give an object with an act method, such as what "
            "load_policy returns, or the path of a run or a checkpoint."
        )
    return policy


def policy_factory(policy: Any, *, is_copied: bool) -> Callable[[AgentSpec], Any] | None:
    """Return what makes a sampler's policy, given a user's class or object; or None for None."""
    if policy is None:
        return None
    if not hasattr(policy, "act"):
        raise UsageError(
            f"policy can't be {policy!r:.80}: it has no act method. Give a policy or its class, "
            "an algorithm's name, or what load_policy returns."
        )
    if not isinstance(policy, type):
        return PolicyObject(policy, is_copied=is_copied)
    try:
        inspect.signature(policy).bind("spec")
    except TypeError:
        raise UsageError(
            f"the class {policy.__name__} can't be called with an AgentSpec alone. Have its "
            "__init__ take one, or give an instance as policy=."
        ) from None
    return policy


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
