"""`load_policy`: a trained policy, with no env, learner or event loop."""

import inspect
import os
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.actors.output import guard_output
from asyncrl.algorithms.joint_policy import JointPolicy, build_policy, member_spec, weights_of
from asyncrl.config import registry
from asyncrl.config.layers import Layer, SettingLayers
from asyncrl.config.registry import Component
from asyncrl.config.resolve import resolve
from asyncrl.config.schema import Settings
from asyncrl.data import AgentSpec, Decision, Policy, Rows
from asyncrl.data.joint import split_spaces
from asyncrl.data.policy_map import agent_name
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.seeds import seed_or_random
from asyncrl.data.spaces import MASK, Spaces, has_mask
from asyncrl.data.trees import Array, Tree, follow
from asyncrl.envs.masks import flatten_mask, with_mask
from asyncrl.envs.validation import Actions, BadValue, Copier
from asyncrl.envs.wrapper_statistics import FROZEN, Statistics, load_statistics, of_observations
from asyncrl.errors import UsageError, suggest
from asyncrl.nets.policy import OWN_NETWORK
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.trust import POLICY, TO_ACT, check_trust


class TrainedPolicy:
    """Follows the `Policy` protocol, and adds `predict` for one observation at a time."""

    def __init__(
        self,
        kind: Callable[[AgentSpec], Policy],
        agent: AgentTemplate,
        spaces: Spaces,
        settings: Mapping[str, Any],
        wrapper_statistics: Statistics,
        source: Path,
    ) -> None:
        """`settings` are the run's, as they were stored in the checkpoint at `source`."""
        self.source = source
        self.observation_space = spaces.observation
        self.action_space = spaces.action
        self.kind, self.agent, self.spaces = kind, agent, spaces
        self.settings = settings
        self.wrapper_statistics = wrapper_statistics
        self.inner = policy = build_policy(kind, agent, spaces)
        self._predictors = (
            {
                name: _Predictor(policy.members[name], s.spaces)
                for name, s in policy.agent_groups.items()
            }
            if isinstance(policy, JointPolicy)
            else {"": _Predictor(policy, spaces)}
        )

    def predict(
        self,
        observation: Any,
        state: Tree = None,
        *,
        explore: bool | None = None,
        actor: Any = None,
        mask: Any = None,
    ) -> tuple[Any, Tree]:
        """Return an action, and the `state` to pass with the episode's next observation.

        `actor` is the id of the agent that is to act. It is needed if there are several policies.
        `mask` is needed if the env gave training one from outside its observation.
        """
        explore = self.explores if explore is None else explore
        return self._predictors[self._policy_of(actor)](observation, state, explore, mask)

    @property
    def explores(self) -> bool:
        """Whether the run stored that its policy is to sample its actions."""
        return bool(self.settings["eval"].get("explore_deployed"))

    def restore_wrappers(self, env: Any) -> None:
        """Give wrappers such as `NormalizeObservation` in `env` training's statistics, frozen."""
        loaded = load_statistics(env, self.wrapper_statistics | {FROZEN: True})
        if missing := of_observations(self.wrapper_statistics) - loaded:
            raise UsageError(
                f"this env has no {', '.join(sorted(missing))}. Wrap it as it was in training."
            )

    def initial_state(self, count: int) -> Tree:
        return self.inner.initial_state(count)

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision | Awaitable[Decision]:
        return self.inner.act(rows, state, explore)

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        self.inner.set_weights(weights)
        self.weights = weights

    def reseeded(self, seed: int) -> "TrainedPolicy":
        """Return a copy that explores in its own way."""
        agent = replace(self.agent, seed=seed)
        copy = TrainedPolicy(
            self.kind, agent, self.spaces, self.settings, self.wrapper_statistics, self.source
        )
        copy.set_weights(self.weights)
        return copy

    def of_actor(self, actor: Any) -> "TrainedPolicy":
        """Return the policy of one of many agents, as that of a lone one."""
        name, policy_map, bare = self._policy_of(actor), self.spaces.policy_map, self.spaces.bare
        if policy_map is None:
            return self
        if name in policy_map.random:
            raise UsageError(f"the policy {name} is random, and so has nothing to put to use.")
        agents = split_spaces(self.spaces)
        agent = next(a for a in agents if actor is None or agent_name(a) == agent_name(actor))
        own = agents[agent]
        if bare and agent in (within := split_spaces(bare)):  # Masks from `info` came later.
            own = replace(own, bare=Spaces(own.observation, within[agent].action))
        spec = member_spec(self.agent, own, name)
        plan = replace(self.agent, model=spec.model, seed=spec.seed)
        kind = partial(_build_named, self.kind, name)
        member = TrainedPolicy(kind, plan, own, self.settings, self.wrapper_statistics, self.source)
        member.set_weights(weights_of(name, self.weights))
        return member

    def _policy_of(self, actor: Any) -> str:
        policy_map = self.spaces.policy_map
        if policy_map is None or (actor is None and len(self._predictors) == 1):
            return next(iter(self._predictors))
        if actor is None:
            raise UsageError(
                f"this run has the policies {', '.join(policy_map.policies)}, so it must be known "
                f"who acts. Give actor=, as one of {', '.join(policy_map.table)}."
            )
        if (name := agent_name(actor)) not in policy_map.table:
            raise UsageError(f"unknown actor '{name}'. {suggest(name, policy_map.table)}")
        return policy_map.table[name]


def _build_named(kind: Callable[[AgentSpec], Policy], name: str, spec: AgentSpec) -> Policy:
    return kind(replace(spec, name=name))


class _Predictor:
    def __init__(self, policy: Policy, spaces: Spaces) -> None:
        self._policy = policy
        self._copy = Copier(spaces.observation)
        self._actions = Actions(spaces.action)
        self._spaces = spaces

    def __call__(self, observation: Any, state: Tree, explore: bool, mask: Any) -> tuple[Any, Tree]:
        observation = self._masked(observation, mask)
        only, no, policy = np.zeros(1, np.int64), np.zeros(1, bool), self._policy
        try:
            observation = self._copy(observation)
        except BadValue as error:
            raise UsageError(f"predict was given {str(error).removeprefix('returned ')}") from None
        is_first = np.array([state is None])
        rows = Rows(only, observation, np.zeros(1), is_first, no, no)
        decision = policy.act(rows, policy.initial_state(1) if state is None else state, explore)
        if inspect.iscoroutine(decision):
            decision.close()
        if not isinstance(decision, Decision):
            raise UsageError("this policy's act is async, so predict can't call it. Await act.")
        return self._actions.split(decision.action)[0], decision.state

    def _masked(self, observation: Any, mask: Any) -> Any:
        key = self._spaces.mask_key
        if mask is None and key and not (isinstance(observation, Mapping) and MASK in observation):
            try:
                mask = follow(observation, tuple(key.split("/")))
            except (LookupError, TypeError):
                raise UsageError(
                    "this policy was trained with its env's action mask. Give that as mask=."
                ) from None
        if mask is None:
            return observation
        if not has_mask(self._spaces.observation):
            raise UsageError("this policy was trained with no action mask. Leave out mask=.")
        return with_mask(observation, flatten_mask(mask, self._spaces.action))


def load_policy(
    checkpoint: str | os.PathLike[str],
    *,
    seed: int | None = None,
    algo: Any = None,
    encoder: Any = None,
    trust: bool = False,
) -> TrainedPolicy:
    """Load a checkpoint's policy, or a run's newest. `seed` is for exploring.

    `algo` and `encoder` are needed only if those classes had no importable name. `trust` accepts
    any code and variables that another's run names.
    """
    given = {"algo": algo, "model": {"encoder": encoder}}
    return open_policy(checkpoint, TO_ACT, given, seed=seed, trust=trust)


def open_policy(
    source: str | os.PathLike[str],
    needed: Collection[str],
    given: Mapping[str, Any],
    *,
    seed: int | None = None,
    trust: bool,
) -> TrainedPolicy:
    """`load_policy`, for a caller that will use the `needed` settings, or else those `given`."""
    path, found = checkpoints.locate(source)
    check_checkpoint(path, found, needed, given, trust=trust)
    algo, encoder = given.get("algo"), given.get("model", {}).get("encoder")
    agent = stored_agent(found, seed_or_random(seed), encoder, algo)
    kind = policy_class(found, algo).value
    with guard_output():  # The agent may be given secrets.
        policy = TrainedPolicy(
            kind, agent, found.spaces, found.settings, found.wrapper_statistics, path
        )
        policy.set_weights(found.snapshot.weights)
    return policy


def check_checkpoint(
    path: Path,
    checkpoint: Checkpoint,
    needed: Collection[str],
    given: Mapping[str, Any],
    *,
    trust: bool,
) -> None:
    """`check_trust`, for a checkpoint whose policy is to act."""
    keys = [key for key in needed if not (key == POLICY and given.get("algo"))]
    if any(OWN_NETWORK in name for name in checkpoint.snapshot.weights):
        keys.append("algo")  # Only a network of a subclass's own acts through the learner's class.
    stored = checkpoint.settings | {POLICY: checkpoint.policy}
    check_trust(checkpoints.run_of(path), stored, keys, given, trust=trust)


def stored_agent(
    checkpoint: Checkpoint, seed: int, encoder: Any = None, algo: Any = None
) -> AgentTemplate:
    """Return what a checkpoint's policy is built from, to act on the CPU."""
    stored = {key: checkpoint.settings[key] for key in ("model", "learn", "algo")}
    own = {"algo": algo, "model.encoder": encoder}
    given = Layer("the arguments", {key: value for key, value in own.items() if value is not None})
    layers = SettingLayers(given=[given], stored=Layer("the checkpoint", stored))
    return replace(resolve(layers, Settings, env=None).agent(seed), threads=1)


def policy_class(checkpoint: Checkpoint, algo: Any) -> Component:
    """Find the policy's class by its stored name, unless the user gave the algorithm again."""
    if algo is None:
        return registry.find_policy(checkpoint.policy)
    return registry.policy_of(registry.find_algorithm(algo, stored=False))
