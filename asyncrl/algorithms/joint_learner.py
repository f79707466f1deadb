"""Learn in an env of many agents, with an ordinary learner for each policy."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from asyncrl.algorithms.joint_policy import member_spec
from asyncrl.data import AgentSpec, Batch, Learner
from asyncrl.data.joint import agent_groups
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.regroup import Regrouper
from asyncrl.data.samples import PRIORITIES, PolicySamples
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.stats.metrics import POLICY


class JointLearner:
    """The learner for an env of many agents: it holds an ordinary learner for each policy.

    A frozen policy has a learner too, which only holds its weights.
    """

    def __init__(
        self, build: Callable[[AgentSpec], Learner], agent: AgentTemplate, spaces: Spaces
    ) -> None:
        policy_map = spaces.policy_map
        assert policy_map is not None
        groups = agent_groups(spaces)
        specs = {name: member_spec(agent, group.spaces, name) for name, group in groups.items()}
        self._members: dict[str, Learner] = {
            name: build(spec) for name, spec in specs.items() if name not in policy_map.random
        }
        self._regroupers = {
            name: Regrouper(name, group, has_state=specs[name].state_space is not None)
            for name, group in groups.items()
            if policy_map.learns(name)
        }
        self._batches: dict[str, Batch] = {}  # What each policy last learned from.
        for member in self._members.values():
            if hasattr(member, "weight_keys"):
                self.weight_keys = member.weight_keys
            if hasattr(member, "start_engine"):
                self.start_engine = member.start_engine

    def learn(self, batch: Batch | PolicySamples) -> Iterator[Mapping[str, Any]]:
        """Train each policy on its own agents' rows. Replay has sorted those already.

        Metrics are named after their policy. The loss is also yielded under its plain name.
        """
        if isinstance(batch, Batch):
            self._batches = {}
            for name, regroup in self._regroupers.items():
                policy_batch = regroup(batch)
                if policy_batch is not None:
                    self._batches[name] = policy_batch
        for name, own in self._by_policy(batch).items():
            for metrics in self._members[name].learn(own):
                named = {f"{POLICY}{name}/{k}": v for k, v in metrics.items() if k != PRIORITIES}
                yield named | {key: metrics[key] for key in ("loss", PRIORITIES) if key in metrics}

    def report(self, batch: Batch | PolicySamples) -> dict[str, Any]:
        """Return each policy's report. A `Batch` is the one that was just learned from."""
        reports = {}
        for name, own in self._by_policy(batch).items():
            member = self._members[name]
            if hasattr(member, "report"):
                for key, value in member.report(own).items():
                    reports[f"{name}/{key}"] = value
        return reports

    def _by_policy(self, batch: Batch | PolicySamples) -> Mapping[str, Any]:
        return self._batches if isinstance(batch, Batch) else {batch.policy: batch.samples}

    def weights(self) -> dict[str, Array]:
        """Return every policy's weights, each named `policy/weight`."""
        return {
            f"{name}/{key}": array
            for name, member in self._members.items()
            for key, array in member.weights().items()
        }

    def save(self) -> dict[str, Any]:
        """Return every learner's state, as `state[key][policy]`.

        The policies' names come second, so that a learner's `weight_keys` still apply.
        """
        state: dict[str, Any] = {}
        for name, member in self._members.items():
            for key, value in member.save().items():
                state.setdefault(key, {})[name] = value
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `save` returned."""
        for name, member in self._members.items():
            member.load({key: values[name] for key, values in state.items() if name in values})
