"""Load a trained policy from a checkpoint, with no env, learner or event loop."""

import os
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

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
from asyncrl.data.spaces import MASK, Spaces
from asyncrl.data.trees import Array, Tree
from asyncrl.envs.wrapper_statistics import FROZEN, Statistics, load_statistics, of_observations
from asyncrl.errors import UsageError, suggest
from asyncrl.nets.policy import OWN_NETWORK
from asyncrl.roles.env_rpc import Assignments
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.predictor import Predictor
from asyncrl.storage.trust import POLICY, TO_ACT, check_trust


class TrainedPolicy:
    """A policy with a checkpoint's weights, as `load_policy` returns it.

    It follows the `Policy` protocol, and adds `predict` for one observation or a batch.
    """

    def __init__(
        self,
        kind: Callable[[AgentSpec], Policy],
        agent: AgentTemplate,
        spaces: Spaces,
        settings: Mapping[str, Any],
        wrapper_statistics: Statistics,
        source: Path,
    ) -> None:
        """Build the policy by calling `kind`. It has no trained weights until `set_weights`.

        `settings` are the run's, as they were stored in the checkpoint at `source`.
        """
        self.source = source
        self.observation_space = spaces.observation
        self.action_space = spaces.action
        self.kind = kind
        self.agent = agent
        self.spaces = spaces
        self.settings = settings
        self.wrapper_statistics = wrapper_statistics
        self.assigned: Assignments = {}
        """The attributes that training had set in its envs."""
        self.recent: dict[str, Any] = {}
        """The statistics of training's last episodes, as the checkpoint has them."""
        self.inner = build_policy(kind, agent, spaces)
        self._predictors = _make_predictors(self.inner, spaces, agent)

    def predict(
        self,
        observation: Any,
        state: Tree = None,
        *,
        explore: bool | None = None,
        actor: Any = None,
        mask: Any = None,
        is_first: Any = None,
    ) -> tuple[Any, Tree]:
        """Return an action, and the `state` to pass with the episode's next observation.

        `actor` is the id of the agent that is to act. It is needed if there are several policies.
        `mask` is needed if the env gave training one from outside its observation.

        Given a batch, as from a vector env, it returns a batch. `is_first` then says for each
        whether it begins an episode, so that its part of `state` is to be forgotten.
        """
        explore = self.explores if explore is None else explore
        predictor = self._predictors[self._policy_of(actor)]
        return predictor(observation, state, explore=explore, mask=mask, is_first=is_first)

    @property
    def explores(self) -> bool:
        """Whether the run stored that its policy is to sample its actions."""
        return bool(self.settings["eval"].get("explore_deployed"))

    @property
    def optional_entries(self) -> list[str]:
        """The entries of an observation that only a critic read, which may be left out."""
        return _optional_entries(self.agent.model)

    def restore_wrappers(self, env: Any) -> None:
        """Load training's statistics, frozen, into `env`'s wrappers, such as
        `NormalizeObservation`.
        """
        loaded = load_statistics(env, self.wrapper_statistics | {FROZEN: True})
        missing = of_observations(self.wrapper_statistics) - loaded
        if missing:
            raise UsageError(
                f"this env has no {', '.join(sorted(missing))}. Wrap it as it was in training."
            )

    def initial_state(self, count: int) -> Tree:
        """Return the policy's memory for `count` streams that have yet to act."""
        return self.inner.initial_state(count)

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision | Awaitable[Decision]:
        """Choose an action for each of a batch of rows."""
        return self.inner.act(rows, state, explore)

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Act with these weights from here on, and keep them as the attribute `weights`."""
        self.inner.set_weights(weights)
        self.weights = weights

    def reseeded(self, seed: int) -> "TrainedPolicy":
        """Return a copy that explores with another seed."""
        return self._rebuilt(self.kind, replace(self.agent, seed=seed), self.spaces, self.weights)

    def of_actor(self, actor: Any) -> "TrainedPolicy":
        """Return the policy of one of many agents, in the form of a single agent's."""
        name = self._policy_of(actor)
        policy_map = self.spaces.policy_map
        if policy_map is None:
            return self
        if name in policy_map.random:
            raise UsageError(f"the policy {name} is random, and so has nothing to put to use.")
        agents = split_spaces(self.spaces)
        agent = next(a for a in agents if actor is None or agent_name(a) == agent_name(actor))
        spaces = agents[agent]
        bare = split_spaces(self.spaces.bare) if self.spaces.bare else {}
        if agent in bare:
            # The bare observation space lacks masks from `info`, which are added outside it.
            spaces = replace(spaces, bare=Spaces(spaces.observation, bare[agent].action))
        spec = member_spec(self.agent, spaces, name)
        return self._rebuilt(
            kind=partial(_build_named, self.kind, name),
            agent=replace(self.agent, model=spec.model, learn=spec.learn, seed=spec.seed),
            spaces=spaces,
            weights=weights_of(name, self.weights),
        )

    def _rebuilt(
        self,
        kind: Callable[[AgentSpec], Policy],
        agent: AgentTemplate,
        spaces: Spaces,
        weights: Mapping[str, Array],
    ) -> "TrainedPolicy":
        """Return another policy of the same checkpoint."""
        policy = TrainedPolicy(
            kind=kind,
            agent=agent,
            spaces=spaces,
            settings=self.settings,
            wrapper_statistics=self.wrapper_statistics,
            source=self.source,
        )
        policy.assigned = self.assigned
        policy.recent = self.recent
        policy.set_weights(weights)
        return policy

    def _policy_of(self, actor: Any) -> str:
        """Return the name of the policy that acts for `actor`, who may be None if there is one."""
        policy_map = self.spaces.policy_map
        if policy_map is None or (actor is None and len(self._predictors) == 1):
            return next(iter(self._predictors))
        if actor is None:
            raise UsageError(
                f"this run has the policies {', '.join(policy_map.policies)}, so it must be known "
                f"who acts. Give actor=, as one of {', '.join(policy_map.table)}."
            )
        name = agent_name(actor)
        if name not in policy_map.table:
            raise UsageError(f"unknown actor '{name}'. {suggest(name, policy_map.table)}")
        return policy_map.table[name]


def _build_named(kind: Callable[[AgentSpec], Policy], name: str, spec: AgentSpec) -> Policy:
    return kind(replace(spec, name=name))


def _optional_entries(model: Mapping[str, Any]) -> list[str]:
    return [name for name in model["critic_only"] if name.split("/")[0] != MASK]


def _make_predictors(policy: Policy, spaces: Spaces, agent: AgentTemplate) -> dict[str, Predictor]:
    """Return a predictor for each policy, by its name. A single agent's has the name ""."""
    if not isinstance(policy, JointPolicy):
        return {"": Predictor(policy, spaces, _optional_entries(agent.model))}
    predictors = {}
    for name, group in policy.agent_groups.items():
        optional = _optional_entries(member_spec(agent, group.spaces, name).model)
        predictors[name] = Predictor(policy.members[name], group.spaces, optional)
    return predictors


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
    """Load a policy as `load_policy` does, for a caller that will use more of the run's settings.

    The `needed` settings must be trusted, except those that the user has `given` again.
    """
    path, checkpoint = checkpoints.locate(source)
    check_checkpoint(path, checkpoint, needed, given, trust=trust)
    algo = given.get("algo")
    encoder = given.get("model", {}).get("encoder")
    agent = stored_agent(checkpoint.settings, seed_or_random(seed), encoder=encoder, algo=algo)
    kind = policy_class(checkpoint, algo).value
    with guard_output():  # The agent may be given secrets.
        policy = TrainedPolicy(
            kind=kind,
            agent=agent,
            spaces=checkpoint.spaces,
            settings=checkpoint.settings,
            wrapper_statistics=checkpoint.wrapper_statistics,
            source=path,
        )
        policy.set_weights(checkpoint.snapshot.weights)
    policy.assigned = checkpoint.assigned
    policy.recent = checkpoint.metrics["recent"]
    return policy


def check_checkpoint(
    path: Path,
    checkpoint: Checkpoint,
    needed: Collection[str],
    given: Mapping[str, Any],
    *,
    trust: bool,
) -> None:
    """Raise `UsageError` unless a checkpoint's policy may be built and run. See `check_trust`."""
    keys = [key for key in needed if not (key == POLICY and given.get("algo"))]
    if any(OWN_NETWORK in name for name in checkpoint.snapshot.weights):
        keys.append("algo")  # Only a network of a subclass's own acts through the learner's class.
    stored = checkpoint.settings | {POLICY: checkpoint.policy}
    check_trust(checkpoints.run_of(path), stored, keys, given, trust=trust)


def acting_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a run's settings that its policy is built from."""
    return {key: settings[key] for key in ("model", "learn", "algo", "policies") if key in settings}


def stored_agent(
    settings: Mapping[str, Any], seed: int, encoder: Any = None, algo: Any = None
) -> AgentTemplate:
    """Return what the policy of a run with these settings is built from, to act on the CPU."""
    stored = acting_settings(settings)
    code = {"algo": algo, "model.encoder": encoder}
    given = Layer("the arguments", {key: value for key, value in code.items() if value is not None})
    layers = SettingLayers(given=[given], stored=Layer("the checkpoint", stored))
    return replace(resolve(layers, Settings, env=None).agent(seed), threads=1)


def policy_class(checkpoint: Checkpoint, algo: Any) -> Component:
    """Find the policy's class by its stored name, unless the user gave the algorithm again."""
    if algo is None:
        return registry.find_policy(checkpoint.policy)
    return registry.policy_of(registry.find_algorithm(algo, stored=False))
