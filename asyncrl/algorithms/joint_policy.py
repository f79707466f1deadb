"""Act for an env of many agents, by handing each agent's rows to its own policy."""

import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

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
    if spaces.policy_map:
        return JointPolicy(kind, agent, spaces)
    return kind(agent.spec(spaces))


def member_spec(agent: AgentTemplate, spaces: Spaces, name: str) -> AgentSpec:
    """Return one policy's spec. Of the entries that `model` names, it gets those that it has."""
    own = agent.policies.get(name, {})
    model = {**agent.model, **own.get("model", {})}
    if model.get("small_boards") is None:
        model["small_boards"] = True
    entries = entry_names(spaces.observation)
    heads = entry_names(spaces.action) | {kind.__name__ for kind in NUMERIC}
    for key in ("ignore", "critic_only"):
        model[key] = [entry for entry in model[key] if entry in entries]
    model["distributions"] = {k: v for k, v in model["distributions"].items() if k in heads}
    learn = {**agent.learn, **own.get("learn", {})}
    member = replace(agent, model=model, learn=learn, seed=derive_seed(agent.seed, name))
    return replace(member.spec(spaces), name=name)


def weights_of(name: str, weights: Mapping[str, Array]) -> dict[str, Array]:
    """Return one policy's weights, from among those of all."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}


class _Request(NamedTuple):
    """One policy's part in a call of `JointPolicy.act`."""

    present: Array  # [envs, agents]: which of its agents have a row.
    memory: Tree  # [envs, agents, ...]: that of all its agents, before they act.
    answer: Any  # What its `act` returned: a `Decision` yet to be checked, or an awaitable.


class JointPolicy:
    """The policy for an env of many agents: it holds an ordinary policy for each agent group.

    Its memory and its extras are dicts by the policy's name, of [envs, agents, ...].
    """

    def __init__(
        self, kind: Callable[[AgentSpec], Policy], agent: AgentTemplate, spaces: Spaces
    ) -> None:
        assert spaces.policy_map is not None
        self._policy_map = spaces.policy_map
        self.agent_groups = agent_groups(spaces)
        self.members: dict[str, Any] = {}
        self._initial: dict[str, Tree] = {}  # The initial state of each policy that has a memory.
        for name, agent_group in self.agent_groups.items():
            spec = member_spec(agent, agent_group.spaces, name)
            is_random = name in self._policy_map.random
            self.members[name] = RandomPolicy.of(spec) if is_random else kind(spec)
            state = self.members[name].initial_state(1)
            if list(tree_leaves(state)):
                self._initial[name] = tree_map(as_array, state)
        self.is_async = any(inspect.iscoroutinefunction(m.act) for m in self.members.values())
        """Whether `act` gives an awaitable. That holds even when no async policy has a row."""
        # Each policy's decision for no rows, which has the shapes and dtypes of its columns.
        self._empty_decisions: dict[str, Decision] = {}

    def initial_state(self, count: int) -> Tree:
        """Return the memory of every agent of `count` envs; `()` if no policy has one."""
        states = {}
        for name, state in self._initial.items():
            agents = len(self.agent_groups[name].agents)
            states[name] = tree_get(state, np.zeros((count, agents), np.int64))
        return states or ()

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Give each policy its own weights. A random one has none."""
        for name in self.members.keys() - self._policy_map.random:
            self.members[name].set_weights(weights_of(name, weights))

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision | Awaitable[Decision]:
        """Have each policy act for its agents. The result is awaitable if any policy's is."""
        requests = {name: self._ask(name, rows, state, explore) for name in self.members}
        self.is_async |= any(inspect.isawaitable(request.answer) for request in requests.values())
        if not self.is_async:
            return self._combine(requests)

        async def finish() -> Decision:
            for name, request in requests.items():
                if inspect.isawaitable(request.answer):
                    requests[name] = request._replace(answer=await request.answer)
            return self._combine(requests)

        return finish()

    def _ask(self, name: str, rows: Rows, state: Tree, explore: bool) -> _Request:
        """Call one policy on the rows of those of its agents that are present."""
        group = self.agent_groups[name]
        member = self.members[name]
        initial = self._initial.get(name, ())
        fields, present = group.rows(rows.observation)
        memory = tree_map(np.copy, state[name]) if name in self._initial else ()
        tree_put(memory, fields["is_first"], initial)
        if present.any():
            agent_rows = Rows(group.streams(rows.streams)[present], **tree_get(fields, present))
            answer = member.act(agent_rows, tree_get(memory, present), explore)
        elif name in self._empty_decisions:
            answer = self._empty_decisions[name]
        else:
            # Every joint row needs the same columns, so a made-up row finds out what they are.
            made_up = Rows(
                streams=group.streams(rows.streams)[0, :1],
                observation=example(group.spaces.observation),
                reward=np.zeros(1),
                is_first=np.ones(1, bool),
                is_last=np.zeros(1, bool),
                is_terminal=np.zeros(1, bool),
            )
            answer = member.act(made_up, initial, explore)
        return _Request(present, memory, answer)

    def _combine(self, requests: Mapping[str, _Request]) -> Decision:
        """Merge the policies' decisions into one, with a row for each env."""
        actions: dict[Any, Tree] = {}
        states = {}
        extras = {}
        events = defaultdict(list)
        for name, (present, memory, answer) in requests.items():
            group = self.agent_groups[name]
            count = int(present.sum())
            if name not in self._empty_decisions:  # This is its first answer.
                answer = check_decision(answer, group.spaces.action, count or 1)
                self._empty_decisions[name] = Decision(**tree_get(vars(answer), slice(0)))
            if not count:
                answer = self._empty_decisions[name]
            action = _scatter(answer.action, present)
            for index, agent in enumerate(group.agents):
                actions[agent] = tree_get(action, (slice(None), index))
            if name in self._initial:
                states[name] = _scatter(answer.state, present, memory)
            if self._policy_map.learns(name):
                extras[name] = _scatter(answer.extras, present) | {STATE: memory}
            for event, values in answer.events.items():
                blank = np.full(present.shape + values.shape[1:], np.nan)
                events[event].append(_scatter(values, present, blank).reshape(len(present), -1))
        joined_events = {event: np.concatenate(columns, 1) for event, columns in events.items()}
        return Decision(action=actions, state=states or (), extras=extras, events=joined_events)


def _scatter(values: Tree, present: Array, *background: Tree) -> Any:
    """Put `values` where `present` is true, and elsewhere zeros, or what `background` has there."""

    def scatter(leaf: Array, background_leaf: Array | None = None) -> Array:
        if background_leaf is None:
            column = np.zeros(present.shape + leaf.shape[1:], leaf.dtype)
        else:
            column = background_leaf.astype(np.result_type(leaf, background_leaf))
        column[present] = leaf
        return column

    return tree_map(scatter, values, *background)
