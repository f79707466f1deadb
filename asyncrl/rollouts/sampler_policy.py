"""Build the policy that a sampler acts with, once its env's spaces are known."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from asyncrl.algorithms.joint_policy import JointPolicy
from asyncrl.data import AgentSpec
from asyncrl.data.joint import default_policies, is_joint, split_spaces
from asyncrl.data.policy_map import PolicyMap
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Tree
from asyncrl.envs.masks import count_options, space_with_mask
from asyncrl.errors import UsageError
from asyncrl.nets.uniform import RandomPolicy


@dataclass(frozen=True, eq=False)
class PolicyObject:
    """Stands in for a policy's class: calling it gives the user's object, if that suits the env."""

    policy: Any
    is_copied: bool = False
    """Whether each of several samplers has a copy. A trained policy then gets a seed of its own."""

    def __call__(self, spec: AgentSpec) -> Any:
        policy = self.policy
        if isinstance(policy, RandomPolicy) and _lacks_only_mask(policy, spec):
            policy = policy.observing(spec.observation_space)
        for name in ("observation_space", "action_space"):
            own = getattr(policy, name, None)
            if own is not None and own != getattr(spec, name):
                raise UsageError(
                    f"the policy's {name} is {own}, but the env's is {getattr(spec, name)}. "
                    "Use the env, env_config and wrappers that it was made for."
                )
        if self.is_copied and hasattr(policy, "reseeded"):
            return policy.reseeded(spec.seed)
        return policy


def build_sampling_policy(
    factory: Callable[[AgentSpec], Any], agent: AgentTemplate, spaces: Spaces
) -> Any:
    """Return a sampler's policy for an env with these spaces.

    With many agents, a class is built once for each group of them, as in training. An object can't
    be, so it acts on the joint rows. That is what a loaded policy of many agents expects.
    """
    if isinstance(factory, PolicyObject) or not is_joint(spaces.observation):
        return factory(agent.spec(spaces))
    for method in ("initial_state", "set_weights"):
        if isinstance(factory, type) and not hasattr(factory, method):
            raise UsageError(
                f"for an env of many agents, the class {factory.__name__} needs the method "
                f"{method}, as in training. See docs/agents.md."
            )
    return JointPolicy(factory, agent, with_default_policy_map(spaces))


def build_random_policy(agent: AgentTemplate, spaces: Spaces) -> Any:
    """Return a policy that acts at random. With many agents, each obeys its own mask."""
    if not is_joint(spaces.observation):
        return RandomPolicy(spaces.observation, spaces.action, agent.seed)
    policy_map = with_default_policy_map(spaces).policy_map
    assert policy_map is not None
    all_random = replace(policy_map, random=policy_map.policies)
    never_called: Any = None
    return JointPolicy(never_called, agent, replace(spaces, policy_map=all_random))


def with_default_policy_map(spaces: Spaces) -> Spaces:
    """Return joint spaces with training's default map: agents with equal spaces share a policy."""
    table = default_policies(split_spaces(spaces))
    return replace(spaces, policy_map=PolicyMap(table=table, frozen=[], random=[]))


def initial_state(policy: Any, count: int) -> Tree:
    """Return the starting memory of a user's policy, which need not have the method."""
    return policy.initial_state(count) if hasattr(policy, "initial_state") else ()


def _lacks_only_mask(policy: RandomPolicy, spec: AgentSpec) -> bool:
    """Say whether the env's observations are the policy's with an action mask added."""
    masked = space_with_mask(policy.observation_space, count_options(spec.action_space) or 1)
    return masked == spec.observation_space and masked != policy.observation_space
