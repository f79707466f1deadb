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
    """Wrappers can reach the base env in many ways, so its own `step` is replaced until `close`."""

    def __init__(self, env: Any, journal: Journal, switches: Switches) -> None:
        super().__init__(env)
        self.journal = journal
        self._switches = switches
        self._outer, base = _Layer(env), self.unwrapped
        if getattr(base, HOOK, None) is not None:
            raise UsageError("this env is watched already. Watch it once, outside its wrappers.")
        self._probe = _Probe(base, journal, switches)
        setattr(base, HOOK, journal)
        base.step = self._probe.step

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        self.journal.begin_episode()
        self._probe.acted.clear()
        return then(self.env.reset(*arguments, **keywords), self._after_reset)

    def step(self, action: Any) -> Any:
        if self._outer.is_farewell(action):
            return then(self.env.step(action), self._note_actor)
        if self._switches.actions:
            for actor, space, own in self._outer.actions(action):
                for head, kind, value in _heads(space, own):
                    self.journal.add("action", value, {"head": head, "kind": kind} | _of(actor))
        return then(self.env.step(action), self._after_step)

    def close(self) -> Any:
        self._probe.remove()
        return super().close()

    def _after_reset(self, result: Any) -> None:
        self.journal.end_reset()
        self._note_actor(result)

    def _after_step(self, result: Any) -> None:
        outer, wanted = self._outer, self._switches.info
        outer.report(result, "processed", self.journal, self._switches)
        for actor, info in outer.infos(result).items() if wanted else ():
            for path, value in _entries(info):
                if _is_numeric(value) and _is_listed(path, wanted):
                    self.journal.add("info", value, {"key": path_name(path)} | _of(actor))
        self.journal.end_decision(done=outer.is_done(result))
        self._note_actor(result)

    def _note_actor(self, result: Any) -> None:
        if self._outer.takes_turns:
            self.journal.actor = self.env.agent_selection if self.env.agents else None


class _Probe:
    """Sees each step of the base env. A round is over when the next to act has acted in it."""

    def __init__(self, base: Any, journal: Journal, switches: Switches) -> None:
        self.acted: set[Any] = set()
        self._base, self._layer = base, _Layer(base)
        self._step, self._is_own = base.step, "step" in vars(base)
        self._journal, self._switches = journal, switches

    def step(self, action: Any) -> Any:
        if self._layer.is_farewell(action):
            return self._step(action)
        self._journal.close_step()
        actor = self._base.agent_selection if self._layer.takes_turns else None
        return then(self._step(action), partial(self._after_step, actor))

    def remove(self) -> None:
        own = vars(self._base)
        if own.pop(HOOK, None) is not None:
            del own["step"]
            own.update({"step": self._step} if self._is_own else {})

    def _after_step(self, actor: Any, result: Any) -> None:
        layer, ends_round = self._layer, True
        if layer.takes_turns:
            self.acted.add(actor)
            if ends_round := self._base.agent_selection in self.acted or layer.is_done(result):
                self.acted.clear()
        self._journal.open_step(ends_round=ends_round)
        layer.report(result, "original", self._journal, self._switches)


class _Layer:
    """Reads a step of any kind of env as values by actor. A lone agent is the actor None."""

    def __init__(self, env: Any) -> None:
        self.takes_turns = takes_turns(env)
        self._has_many = has_many_agents(env)
        self._env = env

    def is_farewell(self, action: Any) -> bool:
        """An agent that is done is given None, which is no step."""
        return self.takes_turns and action is None

    def actions(self, action: Any) -> list[tuple[Any, Space, Any]]:
        if not self._has_many:
            return [(None, self._env.action_space, action)]
        each = {self._env.agent_selection: action} if self.takes_turns else action
        return [(actor, self._env.action_space(actor), own) for actor, own in each.items()]

    def report(self, result: Any, stage: str, journal: Journal, switches: Switches) -> None:
        for actor, observation in self._observations(result) if switches.observations else ():
            for path, value in _entries(observation):
                labels = {"stage": stage, "key": path_name(path)}
                journal.add("observation", value, labels | _of(actor))
        for actor, reward in self._part(result, 1, "rewards").items() if switches.rewards else ():
            journal.add("reward", reward, {"stage": stage} | _of(actor))

    def infos(self, result: Any) -> Mapping[Any, Any]:
        infos = self._part(result, 4, "infos")
        if self.takes_turns:  # The others' are from their own turns.
            return {actor: infos[actor] for actor in infos.keys() & {self._env.agent_selection}}
        return infos

    def is_done(self, result: Any) -> bool:
        ends = self._part(result, 2, "terminations"), self._part(result, 3, "truncations")
        actors = self._env.agents if self._has_many else [None]
        return all(ends[0].get(actor) or ends[1].get(actor) for actor in actors)

    def _observations(self, result: Any) -> list[tuple[Any, Any]]:
        if not self.takes_turns:
            return list(self._part(result, 0, "").items())
        actor = self._env.agent_selection
        return [(actor, self._env.observe(actor))] if actor in self._env.agents else []

    def _part(self, result: Any, place: int, attribute: str) -> Mapping[Any, Any]:
        part = getattr(self._env, attribute) if self.takes_turns else step_values(result)[place]
        return (part or {}) if self._has_many else {None: part}


def _of(actor: Any) -> dict[str, str]:
    return {} if actor is None else {"actor": agent_name(actor)}


def _heads(space: Space, action: Any) -> Iterator[tuple[str, str, Any]]:
    for path, leaf in leaves(space):
        kind = next((kind for known, kind in _KINDS.items() if isinstance(leaf, known)), "other")
        if isinstance(leaf, spaces.MultiDiscrete):
            for index, choice in enumerate(np.ravel(follow(action, path))):
                yield path_name((*path, index)), kind, choice
        else:
            yield path_name(path), kind, follow(action, path)


def _entries(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping | tuple) and len(path) < _MAX_DEPTH:
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _entries(part, (*path, key))
    else:
        yield path, value


def _is_listed(path: Path, keys: bool | Sequence[str]) -> bool:
    if isinstance(keys, bool):
        return keys
    return any(path_name(path[: end + 1]) in keys for end in range(len(path)))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real)
