"""Keep an env's journal, by watching both its outermost `step` and its base env's."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.data.policy_map import agent_name
from asyncrl.data.spaces import Space, leaves
from asyncrl.data.trees import Path, follow, path_name
from asyncrl.envs.proxy_wrappers import ProxyWrapper, has_many_agents, takes_turns, then
from asyncrl.envs.validation import step_values
from asyncrl.errors import UsageError
from asyncrl.stats.journal import HOOK, Journal

_MAX_DEPTH = 16
_OBSERVATION, _REWARD, _TERMINATED, _TRUNCATED, _INFO = range(5)  # In the result of `step`.
_KINDS = {
    spaces.Discrete: "discrete",
    spaces.MultiDiscrete: "discrete",
    spaces.Box: "continuous",
    spaces.MultiBinary: "multi-binary",
}


@dataclass(frozen=True)
class Switches:
    """What a monitor makes events of. `info` is all of its numbers, or a list of keys."""

    observations: bool = False
    actions: bool = False
    rewards: bool = False
    info: bool | Sequence[str] = False


class Monitor(ProxyWrapper):
    """The outermost wrapper of a monitored env, which writes its steps to `journal` as events.

    Wrappers can reach the base env in many ways, so that env's own `step` is replaced until
    `close`.
    """

    def __init__(self, env: Any, journal: Journal, switches: Switches) -> None:
        super().__init__(env)
        self.journal = journal
        self._switches = switches
        self._outer = _StepReader(env)
        base = self.unwrapped
        if getattr(base, HOOK, None) is not None:
            raise UsageError("this env is watched already. Watch it once, outside its wrappers.")
        self._hook = _BaseStepHook(base, journal, switches)
        setattr(base, HOOK, journal)
        base.step = self._hook.step

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        self.journal.begin_episode()
        self._hook.acted.clear()
        return then(self.env.reset(*arguments, **keywords), self._after_reset)

    def step(self, action: Any) -> Any:
        if self._outer.is_dead_step(action):
            return then(self.env.step(action), self._note_actor)
        if self._switches.actions:
            for actor, space, own in self._outer.actions(action):
                for head, kind, value in _heads(space, own):
                    self.journal.add(
                        "action", value, {"head": head, "kind": kind} | _actor_label(actor)
                    )
        return then(self.env.step(action), self._after_step)

    def close(self) -> Any:
        self._hook.remove()
        return super().close()

    def _after_reset(self, result: Any) -> None:
        self.journal.end_reset()
        self._note_actor(result)

    def _after_step(self, result: Any) -> None:
        outer = self._outer
        keys = self._switches.info
        outer.report(result, "processed", self.journal, self._switches)
        infos = outer.infos(result) if keys else {}
        for actor, info in infos.items():
            for path, value in _entries(info):
                if _is_numeric(value) and _is_listed(path, keys):
                    self.journal.add("info", value, {"key": path_name(path)} | _actor_label(actor))
        self.journal.end_decision(done=outer.is_done(result))
        self._note_actor(result)

    def _note_actor(self, result: Any) -> None:
        """Tell the journal whose turn it is, in a turn-based env."""
        if self._outer.takes_turns:
            self.journal.actor = self.env.agent_selection if self.env.agents else None


class _BaseStepHook:
    """Replaces the base env's `step`, to see each call of it beneath the wrappers.

    In a turn-based env, a round is over when the next agent to act has already acted in it.
    """

    def __init__(self, base: Any, journal: Journal, switches: Switches) -> None:
        self.acted: set[Any] = set()
        self._base = base
        self._reader = _StepReader(base)
        self._step = base.step
        self._was_instance_attribute = "step" in vars(base)
        self._journal = journal
        self._switches = switches

    def step(self, action: Any) -> Any:
        if self._reader.is_dead_step(action):
            return self._step(action)
        self._journal.close_step()
        actor = self._base.agent_selection if self._reader.takes_turns else None
        return then(self._step(action), partial(self._after_step, actor))

    def remove(self) -> None:
        """Give the base env its own `step` back."""
        attributes = vars(self._base)
        if attributes.pop(HOOK, None) is None:
            return
        del attributes["step"]
        if self._was_instance_attribute:
            attributes["step"] = self._step

    def _after_step(self, actor: Any, result: Any) -> None:
        reader = self._reader
        ends_round = True
        if reader.takes_turns:
            self.acted.add(actor)
            ends_round = self._base.agent_selection in self.acted or reader.is_done(result)
            if ends_round:
                self.acted.clear()
        self._journal.open_step(ends_round=ends_round)
        reader.report(result, "original", self._journal, self._switches)


class _StepReader:
    """Reads a step of any kind of env as values by actor. A lone agent is the actor None."""

    def __init__(self, env: Any) -> None:
        self.takes_turns = takes_turns(env)
        self._has_many = has_many_agents(env)
        self._env = env

    def is_dead_step(self, action: Any) -> bool:
        """Say whether this is the None that a finished agent is given, which is no real step."""
        return self.takes_turns and action is None

    def actions(self, action: Any) -> list[tuple[Any, Space, Any]]:
        """Return each acting agent, with its action space and its action."""
        if not self._has_many:
            return [(None, self._env.action_space, action)]
        each = {self._env.agent_selection: action} if self.takes_turns else action
        return [(actor, self._env.action_space(actor), own) for actor, own in each.items()]

    def report(self, result: Any, stage: str, journal: Journal, switches: Switches) -> None:
        """Add a step's observations and rewards to the journal, as far as they are switched on."""
        if switches.observations:
            for actor, observation in self._observations(result):
                for path, value in _entries(observation):
                    labels = {"stage": stage, "key": path_name(path)}
                    journal.add("observation", value, labels | _actor_label(actor))
        if switches.rewards:
            for actor, reward in self._by_actor(result, _REWARD, "rewards").items():
                journal.add("reward", reward, {"stage": stage} | _actor_label(actor))

    def infos(self, result: Any) -> Mapping[Any, Any]:
        """Return the `info` of each agent that this step gave one."""
        infos = self._by_actor(result, _INFO, "infos")
        if self.takes_turns:  # The others' are from their own turns.
            return {actor: infos[actor] for actor in infos.keys() & {self._env.agent_selection}}
        return infos

    def is_done(self, result: Any) -> bool:
        """Say whether the episode is over for every agent."""
        terminations = self._by_actor(result, _TERMINATED, "terminations")
        truncations = self._by_actor(result, _TRUNCATED, "truncations")
        actors = self._env.agents if self._has_many else [None]
        return all(terminations.get(actor) or truncations.get(actor) for actor in actors)

    def _observations(self, result: Any) -> list[tuple[Any, Any]]:
        if not self.takes_turns:
            return list(self._by_actor(result, _OBSERVATION, "").items())
        actor = self._env.agent_selection
        return [(actor, self._env.observe(actor))] if actor in self._env.agents else []

    def _by_actor(self, result: Any, index: int, attribute: str) -> Mapping[Any, Any]:
        """Return one value of a step, by actor.

        It is at `index` in the step's result, or in the `attribute` of a turn-based env.
        """
        part = getattr(self._env, attribute) if self.takes_turns else step_values(result)[index]
        return (part or {}) if self._has_many else {None: part}


def _actor_label(actor: Any) -> dict[str, str]:
    return {} if actor is None else {"actor": agent_name(actor)}


def _heads(space: Space, action: Any) -> Iterator[tuple[str, str, Any]]:
    """Yield the name, kind and value of each head of an action. A MultiDiscrete has several."""
    for path, leaf in leaves(space):
        kind = next((kind for known, kind in _KINDS.items() if isinstance(leaf, known)), "other")
        if isinstance(leaf, spaces.MultiDiscrete):
            for index, choice in enumerate(np.ravel(follow(action, path))):
                yield path_name((*path, index)), kind, choice
        else:
            yield path_name(path), kind, follow(action, path)


def _entries(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and value of each leaf within mappings and tuples."""
    if isinstance(value, Mapping | tuple) and len(path) < _MAX_DEPTH:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, part in items:
            yield from _entries(part, (*path, key))
    else:
        yield path, value


def _is_listed(path: Path, keys: bool | Sequence[str]) -> bool:
    """Say whether `keys` names this path or one that holds it. True names them all."""
    if isinstance(keys, bool):
        return keys
    return any(path_name(path[: end + 1]) in keys for end in range(len(path)))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real)
