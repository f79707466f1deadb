"""Learn in an env of many agents, with an ordinary on-policy learner for each policy."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from asyncrl.algorithms.joint_policy import member_spec
from asyncrl.data import AgentSpec, Batch, Learner
from asyncrl.data.joint import agent_groups
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.regroup import Regrouper
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.stats.metrics import POLICY


class JointLearner:
    """A frozen policy has a learner too, which only holds its weights."""

    def __init__(
        self, build: Callable[[AgentSpec], Learner], agent: AgentTemplate, spaces: Spaces
    ) -> None:
        policy_map, everyone = spaces.policy_map, agent_groups(spaces)
        assert policy_map is not None
        self._members: dict[str, Any] = {
            name: build(member_spec(agent, agent_group.spaces, name))
            for name, agent_group in everyone.items()
            if name not in policy_map.random
        }
        self._regroupers = {n: Regrouper(n, s) for n, s in everyone.items() if policy_map.learns(n)}
        self._batches: dict[str, Batch] = {}
        for member in self._members.values():
            if hasattr(member, "weight_keys"):
                self.weight_keys = member.weight_keys

    def learn(self, batch: Batch) -> Iterator[Mapping[str, Any]]:
        self._batches = {n: own for n, split in self._regroupers.items() if (own := split(batch))}
        for name, own in self._batches.items():
            for metrics in self._members[name].learn(own):
                named = {f"{POLICY}{name}/{key}": value for key, value in metrics.items()}
                yield named | ({"loss": metrics["loss"]} if "loss" in metrics else {})

    def report(self, batch: Batch) -> dict[str, Any]:
        """Report on the batch that was just learned from."""
        return {
            f"{name}/{key}": value
            for name, own in self._batches.items()
            if hasattr(self._members[name], "report")
            for key, value in self._members[name].report(own).items()
        }

    def weights(self) -> dict[str, Array]:
        each = self._members.items()
        return {f"{name}/{key}": x for name, member in each for key, x in member.weights().items()}

    def save(self) -> dict[str, Any]:
        """The policies' names come second, so that a learner's `weight_keys` still apply."""
        state: dict[str, Any] = {}
        for name, member in self._members.items():
            for key, value in member.save().items():
                state.setdefault(key, {})[name] = value
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        for name, member in self._members.items():
            member.load({key: values[name] for key, values in state.items() if name in values})
