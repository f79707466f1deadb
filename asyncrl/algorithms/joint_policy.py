"""Act for an env of many agents, by handing each agent's rows to its own policy."""

import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from asyncrl.data import AgentSpec, Decision, Policy, Rows
from asyncrl.data.joint import agent_groups
from asyncrl.data.protocols import AgentTemplate, check_decision
from asyncrl.data.rows import STATE
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import NUMERIC, Spaces, entry_names
from asyncrl.data.trees import Array, Tree, as_array, tree_get, tree_leaves, tree_map, tree_put
from asyncrl.envs.validation import example
from asyncrl.nets.uniform import RandomPolicy


def build_policy(
    kind: Callable[[AgentSpec], Policy], agent: AgentTemplate, spaces: Spaces
) -> Policy:
    """Return a policy of that kind, or if the env has many agents, one for each name."""
    return JointPolicy(kind, agent, spaces) if spaces.policy_map else kind(agent.spec(spaces))


def member_spec(agent: AgentTemplate, spaces: Spaces, name: str) -> AgentSpec:
    """Return one policy's spec. Of the entries that `model` names, it gets those that it has."""
    entries, model = entry_names(spaces.observation), dict(agent.model)
    heads = entry_names(spaces.action) | {kind.__name__ for kind in NUMERIC}
    model["ignore"] = [entry for entry in model["ignore"] if entry in entries]
    model["distributions"] = {k: v for k, v in model["distributions"].items() if k in heads}
    return replace(agent.spec(spaces), model=model, seed=derive_seed(agent.seed, name), name=name)


def weights_of(name: str, weights: Mapping[str, Array]) -> dict[str, Array]:
    """Return one policy's weights, from among those of all."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}


class JointPolicy:
    """Its memory and its extras are by the policy's name, and then [envs, agents, ...]."""

    def __init__(
        self, kind: Callable[[AgentSpec], Policy], agent: AgentTemplate, spaces: Spaces
    ) -> None:
        assert spaces.policy_map is not None
        self._policy_map = spaces.policy_map
        self.agent_groups = agent_groups(spaces)
        self.members: dict[str, Any] = {}
        self._initial: dict[str, Tree] = {}  # Of those that have a memory.
        for name, agent_group in self.agent_groups.items():
            spec = member_spec(agent, agent_group.spaces, name)
            is_random = name in self._policy_map.random
            self.members[name] = RandomPolicy.of(spec) if is_random else kind(spec)
            if list(tree_leaves(state := self.members[name].initial_state(1))):
                self._initial[name] = tree_map(as_array, state)
        self._shapes: dict[str, Decision] = {}  # An answer for no rows.

    def initial_state(self, count: int) -> Tree:
        return {
            name: tree_get(state, np.zeros((count, len(self.agent_groups[name].agents)), np.int64))
            for name, state in self._initial.items()
        } or ()

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        for name in self.members.keys() - self._policy_map.random:
            self.members[name].set_weights(weights_of(name, weights))

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision | Awaitable[Decision]:
        asked = {name: self._ask(name, rows, state, explore) for name in self.members}
        if not any(inspect.isawaitable(answer) for *_, answer in asked.values()):
            return self._combine(asked)

        async def finish() -> Decision:
            for name, (*rest, answer) in asked.items():
                asked[name] = *rest, await answer if inspect.isawaitable(answer) else answer
            return self._combine(asked)

        return finish()

    def _ask(self, name: str, rows: Rows, state: Tree, explore: bool) -> tuple[Any, ...]:
        """Return which of its agents have a row, the memory of all, and the policy's answer."""
        agent_group, member = self.agent_groups[name], self.members[name]
        fields, present = agent_group.rows(rows.observation)
        memory = tree_map(np.copy, state[name]) if name in self._initial else ()
        tree_put(memory, fields["is_first"], self._initial.get(name, ()))
        if present.any():
            own = Rows(agent_group.streams(rows.streams)[present], **tree_get(fields, present))
            return present, memory, member.act(own, tree_get(memory, present), explore)
        if name in self._shapes:
            return present, memory, self._shapes[name]
        # Every joint row needs the same columns, so a made-up row finds out what they are.
        yes, observation = np.ones(1, bool), example(agent_group.spaces.observation)
        own = Rows(
            agent_group.streams(rows.streams)[0, :1], observation, np.zeros(1), yes, ~yes, ~yes
        )
        return present, memory, member.act(own, self._initial.get(name, ()), explore)

    def _combine(self, asked: Mapping[str, tuple[Any, ...]]) -> Decision:
        actions: dict[Any, Tree] = {}
        states, extras, events = {}, {}, defaultdict(list)
        for name, (present, memory, answer) in asked.items():
            agent_group, count = self.agent_groups[name], int(present.sum())
            if name not in self._shapes:
                answer = check_decision(answer, agent_group.spaces.action, count or 1)
                self._shapes[name] = Decision(**tree_get(vars(answer), slice(0)))
            answer = answer if count else self._shapes[name]
            action = _spread(answer.action, present)
            actions |= {
                a: tree_get(action, (slice(None), i)) for i, a in enumerate(agent_group.agents)
            }
            if name in self._initial:
                states[name] = _spread(answer.state, present, memory)
            if self._policy_map.learns(name):
                extras[name] = _spread(answer.extras, present) | {STATE: memory}
            for event, values in answer.events.items():
                blank = np.full(present.shape + values.shape[1:], np.nan)
                events[event].append(_spread(values, present, blank).reshape(len(present), -1))
        joined = {event: np.concatenate(parts, 1) for event, parts in events.items()}
        return Decision(actions, states or (), extras, joined)


def _spread(values: Tree, present: Array, *rest: Tree) -> Any:
    """Put `values` where `present` is true, and elsewhere zeros, or what `rest` has there."""

    def spread(own: Array, others: Array | None = None) -> Array:
        if others is None:
            column = np.zeros(present.shape + own.shape[1:], own.dtype)
        else:
            column = others.astype(np.result_type(own, others))
        column[present] = own
        return column

    return tree_map(spread, values, *rest)
