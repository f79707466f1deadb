"""A fixed opponent in a game of many agents: random, a scripted class, or another run's policy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from asyncrl.algorithms.joint_policy import JointPolicy, member_spec
from asyncrl.data import AgentSpec, Policy
from asyncrl.data.joint import split_spaces
from asyncrl.data.policy_map import PolicyMap
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array, Tree
from asyncrl.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Opponent:
    """What a fixed opponent is built from. With no `kind`, it plays at random."""

    label: str
    """Its name in metrics."""
    kind: Callable[[AgentSpec], Any] | None = None
    agent: AgentTemplate | None = None
    spaces: Spaces | None = None
    weights: Mapping[str, Array] = field(default_factory=dict)
    """These three are those of its run, if it is another run's policy."""

    def check_spaces(self, spaces: Spaces) -> None:
        """Raise `UsageError` unless it can play in an env with these spaces."""
        theirs = self.spaces
        if theirs and not (theirs.policy_map and split_spaces(theirs) == split_spaces(spaces)):
            raise UsageError(
                f"the opponent {self.label} has other agents or spaces. Give a run of the same env."
            )

    def policy_map(self, ours: PolicyMap) -> PolicyMap:
        """Return which of its policies plays each agent, given the map of the run that it meets."""
        if self.spaces and self.spaces.policy_map:
            return self.spaces.policy_map
        return PolicyMap(ours.table, frozen=[], random=[] if self.kind else ours.policies)

    def build_member(self, name: str, spec: AgentSpec) -> Policy:
        """Build its policy `name`, for the spaces and the seed of `spec`."""
        assert self.kind is not None
        if not (self.agent and self.spaces):
            return _Scripted(self.kind(replace(spec, name=name)))
        state = next(iter(split_spaces(self.spaces).values())).state
        spaces = Spaces(spec.observation_space, spec.action_space, state=state)
        policy: Policy = self.kind(member_spec(replace(self.agent, seed=spec.seed), spaces, name))
        return policy

    def build(self, agent: AgentTemplate, spaces: Spaces) -> JointPolicy:
        """Return it as a policy for all the agents of a run that has `agent` and `spaces`."""
        assert spaces.policy_map is not None
        mapped = replace(spaces, policy_map=self.policy_map(spaces.policy_map))
        policy = JointPolicy(partial(_build_by_name, self), agent, mapped)
        policy.set_weights(self.weights)
        return policy


def _build_by_name(opponent: Opponent, spec: AgentSpec) -> Policy:
    return opponent.build_member(spec.name, spec)


class _Scripted:
    """A user's object as a whole `Policy`. It needs only `act`, and has no weights."""

    def __init__(self, script: Any) -> None:
        self._script = script
        self.act = script.act

    def initial_state(self, count: int) -> Tree:
        script = self._script
        return script.initial_state(count) if hasattr(script, "initial_state") else ()

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        pass
