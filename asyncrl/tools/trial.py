"""Build and step an env as a worker would, with random actions, and note all that goes wrong."""

import inspect
import math
import resource
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from time import monotonic, process_time
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from asyncrl.algorithms.joint_policy import build_policy
from asyncrl.algorithms.settings import ModelSettings
from asyncrl.data import Rows
from asyncrl.data.joint import is_joint, split_spaces
from asyncrl.data.policy_map import PolicyMap, agent_name
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.spaces import Spaces, leaves
from asyncrl.data.trees import Tree, follow, path_name
from asyncrl.envs import validation, watch
from asyncrl.envs.context import EnvContext
from asyncrl.envs.copies import interferes
from asyncrl.envs.heartbeat import CALL, CALLS, RESET, STEP, Heartbeat
from asyncrl.envs.instance import EnvInstance
from asyncrl.envs.joint import JointEnv
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.errors import UsageError
from asyncrl.nets.uniform import RandomPolicy
from asyncrl.stats.faults import Fault
from asyncrl.tools import standards
from asyncrl.tools.findings import Findings, Problem
from asyncrl.tools.masks import find_unused_masks

_PACKAGE, _LIVES = Path(__file__).parents[1], 5
_STEPS, _SECONDS, _REPEATED_STEPS, _SETTLED = 2000, 5.0, 50, 20
_COLLIDES = (
    "If it holds a port or a file, derive that from asyncrl.env_context().index. "
    "If two can't share a process, set vectorize=async."
)
_APART = "Stepping one changes the other, so each needs a process: vectorize=async."
_ENDLESS = "If none can end, add --set 'wrappers=[{TimeLimit: {max_episode_steps: N}}]'."
_UNSEEDED = (
    "Call super().reset(seed=seed) first in reset, and draw only from self.np_random. "
    "Until then, training works but can't be repeated."
)
_OLD = (
    "That is Gym's old interface. Define reset(self, *, seed=None, options=None) to return "
    "(observation, info), and have step return (observation, reward, terminated, truncated, info)."
)
# By a word of the `BadValue`.
_REMEDIES = {
    "Gymnasium envs": _OLD,
    "round away": "A network would see only the rounded values.",
    "takes no seed": _OLD,
    "for a space": "Use those of gymnasium.spaces, and subclass gymnasium.Env.",
    "reward that is not": "A learner needs one number. SumRewards can also take weights.",
    "the reward": "Return a finite reward: look for a division by zero, or a state that blows up.",
    "NaN": "Look for a division by zero. If the state can blow up, end the episode before it does.",
    "shape": "Make observation_space's shape that of what is returned.",
}


class Trial:
    """With `apart`, each copy is to have a process of its own, so no second is built here."""

    def __init__(self, plan: EnvGroupSpec, heartbeat: Heartbeat, *, apart: bool = False) -> None:
        self._plan, self._heartbeat, self._apart = plan, heartbeat, apart
        self._problems: dict[str, Problem] = {}
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._computing, self._waits, self._episodes = 0.0, 0, 0
        self._found: Spaces | None = None
        self._needs_processes = False

    async def run(self) -> Findings:
        """An env that fails after many good steps is rebuilt, as it would be in training."""
        for life in range(_LIVES):
            first = self._make(0, life)
            trace: list[Any] = []
            try:
                self._found = found = await self._build(first)
                await self._play(first, found, _STEPS, trace)
                if not (self._has_errors() or self._apart or life):
                    await self._compare(first, found, trace)
                if is_joint(found.observation) and not first.is_coroutine:
                    self._note(await first.call(CALL, list, standards.check_agents(first.env.env)))
                if not self._episodes and len(self._seconds["step"]) >= _STEPS:
                    self._note([Problem(f"ended no episode in {_STEPS:,} random steps", _ENDLESS)])
                break
            except UsageError:
                raise
            except Exception as error:
                is_hopeless = life == _LIVES - 1 and not self._episodes
                is_settled = len(self._seconds["step"]) >= _SETTLED
                self._note([_explain(error, is_survived=is_settled and not is_hopeless)])
                if self._has_errors():
                    break
            finally:
                await self._close(first)
        steps = self._seconds["step"]
        return Findings(
            list(self._problems.values()),
            self._found.describe() if self._found else None,
            first.is_coroutine,
            {call: fmean(each) for call, each in self._seconds.items() if each},
            # On a busy machine, an env that never waits also gets only a share of the time.
            self._computing / sum(steps) if self._waits > len(steps) / 4 else 1.0,
            len(steps),
            self._episodes,
            self._needs_processes,
        )

    def _make(self, index: int, life: int) -> EnvInstance:
        context = EnvContext(index, 1, life, self._plan.seed + life, evaluation=False)
        return EnvInstance(self._plan, context, self._heartbeat)

    def _has_errors(self) -> bool:
        return any(problem.is_error for problem in self._problems.values())

    async def _close(self, instance: EnvInstance) -> None:
        try:
            await instance.close()
        except Exception as error:
            self._note([_explain(error, is_survived=True)])

    async def _build(self, instance: EnvInstance) -> Spaces:
        began = monotonic()
        await instance.build()
        self._seconds["start"].append(monotonic() - began)
        env = instance.env
        if not isinstance(env, JointEnv):
            for space in (env.observation_space, env.action_space):
                if not isinstance(space, spaces.Space):
                    kind = f"{type(space).__module__}.{type(space).__name__}"
                    raise validation.BadValue(f"has a {kind} for a space")
            self._note(standards.check_spaces(instance.env))
            taken = inspect.signature(getattr(instance.env, "unwrapped", instance.env).reset)
            if not any(
                p.name == "seed" or p.kind is p.VAR_KEYWORD for p in taken.parameters.values()
            ):
                raise validation.BadValue("has a reset that takes no seed")
        instance.watch(watch.Findings())
        _, info = validation.reset_values(await instance.call(RESET, instance.reset))
        instance.seed_next_reset()
        found = instance.spaces.finalize()
        if not (is_joint(found.observation) or self._plan.recipe.mask is False):
            self._note(find_unused_masks(instance.base, found, info))
        return found

    async def _compare(self, first: EnvInstance, found: Spaces, trace: list[Any]) -> None:
        """A second copy, beside the first and with its seed, should play alike."""
        second = self._make(1, 0)
        again: list[Any] = []
        try:
            if await self._build(second) != found:
                raise validation.BadValue("has other spaces in its second copy")
            if second.base is first.base or await interferes(first, second):
                self._note([Problem("shares its state with another copy in its process", _APART)])
                self._needs_processes = True
            else:
                await self._play(second, found, _REPEATED_STEPS, again)
        except Exception as error:
            problem = _explain(error, is_survived=True)
            collision = Problem(f"fails beside another copy: it {problem.what}", _COLLIDES, True)
            self._note([problem if len(again) > 1 else collision])
        await self._close(second)
        if not all(map(data_equivalence, trace, again)):
            self._note([Problem("plays differently with the same seed and actions", _UNSEEDED)])

    async def _play(
        self, instance: EnvInstance, found: Spaces, steps: int, trace: list[Any]
    ) -> None:
        """Add the first observations and rewards to `trace`. A bad value is only noted."""
        policy, actions = _random_policy(found), validation.Actions(found.action)
        copy, observation = (
            validation.Copier(found.observation),
            validation.example(found.observation),
        )
        is_over, deadline, no = True, monotonic() + _SECONDS, np.zeros(1, bool)
        while steps and (monotonic() < deadline or len(trace) < 2):
            reward, was_over = 0.0, is_over
            if was_over:
                result = await self._call(instance, RESET, instance.reset)
                value, is_over = validation.reset_values(result)[0], False
            else:
                rows = Rows(np.zeros(1, np.int64), observation, np.zeros(1), no, no, no)
                [action] = actions.split(policy.act(rows, (), True).action)
                result = await self._call(instance, STEP, instance.step, action)
                value, reward, *ends, _ = validation.step_values(result)
                steps, is_over = steps - 1, any(ends)
                self._episodes += is_over
            try:
                observation = copy(value)
                if not math.isfinite(reward := validation.as_reward(reward)):
                    raise validation.BadValue(f"returned the reward {reward}")
                if not is_joint(found.observation):
                    call = "reset" if was_over else "step"
                    self._note(standards.check_result(instance.env, call, result))
                self._note(_check_bounds(found, observation))
            except validation.BadValue as error:
                self._note([_explain(error)])
            if len(trace) < _REPEATED_STEPS:
                trace.append((observation, reward))

    async def _call(self, instance: EnvInstance, kind: int, *call: Any) -> Any:
        waits, used, began = _count_waits(), process_time(), monotonic()
        result = await instance.call(kind, *call)
        self._seconds[CALLS[kind]].append(monotonic() - began)
        if kind == STEP:
            self._computing += process_time() - used
            self._waits += _count_waits() > waits
        return result

    def _note(self, problems: Iterable[Problem]) -> None:
        """Those that differ only in the value that they quote are one."""
        for problem in problems:
            kind = problem.what if "checker" in problem.what else problem.what.partition(": ")[0]
            if problem.is_error or kind not in self._problems:
                self._problems[kind] = problem


def _count_waits() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def _explain(error: Exception, *, is_survived: bool = False) -> Problem:
    if isinstance(error, validation.BadValue):
        remedies = (remedy for sign, remedy in _REMEDIES.items() if sign in str(error))
        return Problem(str(error), next(remedies, "Make it agree with its spaces."), True)
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
    theirs = [frame for frame in frames if not Path(frame.filename).is_relative_to(_PACKAGE)]
    # The user's own line says more than one in a library that it called.
    theirs.sort(key=lambda frame: not frame.filename.startswith((sys.prefix, sys.base_prefix)))
    what = Fault.of("it", error).what
    remedy = f"See {theirs[-1].filename}, line {theirs[-1].lineno}." if theirs else ""
    if "to unpack (expected" in what and "gymnasium/wrappers" in remedy:
        return Problem("returned too few or too many values from step or reset", _OLD, True)
    if is_survived:
        remedy += " Training rebuilds the env and goes on."
    return Problem(what, remedy.strip(), not is_survived)


def _check_bounds(found: Spaces, observation: Tree) -> Iterable[Problem]:
    for path, leaf in leaves(found.observation):
        values = follow(observation, path)
        if isinstance(leaf, spaces.Box) and ((values < leaf.low) | (values > leaf.high)).any():
            entry = f" '{path_name(path)}'" if path else ""
            remedy = "Widen the space's bounds, or clip it. Until then, asyncrl takes it as it is."
            yield Problem(f"returned an observation{entry} beyond its space's bounds", remedy)


def _random_policy(found: Spaces) -> Any:
    if is_joint(found.observation):
        names = [agent_name(agent) for agent in split_spaces(found)]
        found = replace(found, policy_map=PolicyMap({name: name for name in names}, [], names))
    plan = AgentTemplate(ModelSettings().model_dump(), {}, seed=0)
    kind: Any = RandomPolicy.of
    return build_policy(kind, plan, found)
