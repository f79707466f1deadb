"""Build and step an env as a worker would, with random actions, and note all that goes wrong."""

import resource
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import field, replace
from statistics import fmean
from time import monotonic, process_time
from typing import Any, NamedTuple

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from asyncrl.algorithms.joint_policy import build_policy
from asyncrl.algorithms.settings import ModelSettings
from asyncrl.data import Rows
from asyncrl.data.goals import has_goals
from asyncrl.data.joint import is_joint, split_spaces
from asyncrl.data.policy_map import PolicyMap, agent_name
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Tree
from asyncrl.envs import validation, watch
from asyncrl.envs.context import EnvContext
from asyncrl.envs.copies import interferes
from asyncrl.envs.goals import REWARD, find_goal_function
from asyncrl.envs.heartbeat import CALL, CALLS, RESET, STEP, Heartbeat
from asyncrl.envs.instance import EnvInstance
from asyncrl.envs.joint import JointEnv
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.errors import UsageError
from asyncrl.nets.uniform import RandomPolicy
from asyncrl.tools import problems
from asyncrl.tools.problems import Problem, explain_error
from asyncrl.wire import message

# The env is played for this many steps, or for this many seconds if that is less.
STEPS = 2000
SECONDS = 5.0
_COMPARED_STEPS = 50  # How many of the first results a second copy must repeat.
_MOST_BUILDS = 5  # Of an env that keeps raising.
_STEPS_TO_PROVE = 20  # After these, an exception is one that training could live with.

_IF_COPIES_COLLIDE = (
    "If it holds a port or a file, derive that from asyncrl.env_context().index. "
    "If two can't share a process, set vectorize=async."
)
_IF_STATE_IS_SHARED = "Stepping one changes the other, so each needs a process: vectorize=async."
_IF_ENDLESS = "If none can end, add --set 'wrappers=[{TimeLimit: {max_episode_steps: N}}]'."
_IF_NO_GOAL_REWARD = (
    f"Add {REWARD}(achieved_goal, desired_goal, info), so that replay.hindsight=true can learn "
    "from episodes that miss their goal."
)
_IF_UNSEEDED = (
    "Call super().reset(seed=seed) first in reset, and draw only from self.np_random. "
    "Until then, training works but can't be repeated."
)


@message
class Findings:
    """What a trial found out about an env."""

    problems: list[Problem] = field(default_factory=list)
    spaces: dict[str, Any] | None = None
    """Its spaces, as `Spaces.describe` gives them, unless it could not be built."""
    is_coroutine: bool = False
    seconds: dict[str, float] = field(default_factory=dict)
    """The quickest `start`, and the mean `reset` and `step`, as far as any was completed."""
    computing: float = 1.0
    """The fraction of a step's time that it spends computing, and not waiting."""
    steps: int = 0
    episodes: int = 0
    needs_processes: bool = False
    """Whether copies in one process affect each other."""
    has_goals: bool = False
    """Whether it has all that hindsight replay needs."""


class _Outcome(NamedTuple):
    """What a reset or a step gave, for comparing two copies."""

    observation: Tree
    reward: float


class Trial:
    """One trial of an env, in this process. Each call into it is shown on `heartbeat`.

    `spec` has two indices, since a second copy is built beside the first to see if they get along.
    That is left out with `one_per_process`, which says that training would keep them apart.
    """

    def __init__(
        self, spec: EnvGroupSpec, heartbeat: Heartbeat, *, one_per_process: bool = False
    ) -> None:
        self._spec = spec
        self._heartbeat = heartbeat
        self._one_per_process = one_per_process
        self._problems: dict[str, Problem] = {}  # By `Problem.kind`.
        self._spaces: Spaces | None = None
        self._durations: dict[str, list[float]] = defaultdict(list)  # By the kind of call.
        self._cpu_seconds_in_steps = 0.0
        self._steps_that_waited = 0
        self._episodes = 0
        self._is_coroutine = False
        self._needs_processes = False
        self._has_goals = False

    async def run(self) -> Findings:
        """Try the env. If it fails after many good steps it is rebuilt, as in training."""
        for restarts in range(_MOST_BUILDS):
            env = self._new_instance(index=0, restarts=restarts)
            try:
                await self._try(env, is_first_build=restarts == 0)
                break
            except UsageError:
                raise
            except Exception as error:
                has_worked = self._steps >= _STEPS_TO_PROVE
                never_ends_episode = restarts == _MOST_BUILDS - 1 and not self._episodes
                is_survivable = has_worked and not never_ends_episode
                self._note([explain_error(error, is_survivable=is_survivable)])
                if self._has_errors():
                    break
            finally:
                self._is_coroutine = env.is_coroutine
                await self._close(env)
        return self._findings()

    async def _try(self, env: EnvInstance, *, is_first_build: bool) -> None:
        """Build the env, play it, and make the checks that need it to have been played."""
        spaces = await self._build(env)
        self._spaces = spaces
        outcomes: list[_Outcome] = []
        await self._play(env, spaces, STEPS, outcomes)
        if is_first_build and not (self._has_errors() or self._one_per_process):
            await self._compare_with_copy(env, spaces, outcomes)
        if is_joint(spaces.observation) and not env.is_coroutine:
            # The checker plays the env as its generator is read, so that is done within a call.
            self._note(await env.call(CALL, list, problems.check_pettingzoo_api(env.env.env)))
        if not self._episodes and self._steps >= STEPS:
            self._note([never_ends()])

    def _findings(self) -> Findings:
        computing = 1.0
        # On a busy machine, an env that never waits also gets the CPU for only some of the time.
        if self._steps_that_waited > self._steps / 4:
            computing = self._cpu_seconds_in_steps / sum(self._durations["step"])
        return Findings(
            problems=list(self._problems.values()),
            spaces=self._spaces.describe() if self._spaces else None,
            is_coroutine=self._is_coroutine,
            seconds={call: fmean(each) for call, each in self._durations.items() if each},
            computing=computing,
            steps=self._steps,
            episodes=self._episodes,
            needs_processes=self._needs_processes,
            has_goals=self._has_goals,
        )

    def _new_instance(self, *, index: int, restarts: int) -> EnvInstance:
        seed = self._spec.seed + restarts
        context = EnvContext(index=index, worker=1, restarts=restarts, seed=seed, evaluation=False)
        return EnvInstance(self._spec, context, self._heartbeat)

    async def _build(self, env: EnvInstance) -> Spaces:
        """Build the env and check its interface. Return its spaces, as a reset leaves them."""
        self._spec.recipe.creator()  # A worker imports the env's module once, for all its copies.
        began = monotonic()
        await env.build()
        # A constructor may import more, and so be slow only the first time.
        self._durations["start"] = [min([monotonic() - began, *self._durations["start"]])]
        if not isinstance(env.env, JointEnv):
            problems.require_gymnasium_spaces(env.env)
            self._note(problems.check_spaces(env.env))
            problems.require_seed_parameter(env.env)
        env.watch(watch.Findings())
        _, info = validation.reset_values(await env.call(RESET, env.reset))
        env.seed_next_reset()
        spaces = env.spaces.finalize()
        if not (is_joint(spaces.observation) or self._spec.recipe.mask is False):
            self._note(problems.find_unused_masks(env.base, spaces, info))
        if has_goals(spaces.observation):
            self._has_goals = find_goal_function(env.env, REWARD) is not None
            if not self._has_goals:
                self._note([Problem(f"observes goals, but has no {REWARD}", _IF_NO_GOAL_REWARD)])
        return spaces

    async def _close(self, env: EnvInstance) -> None:
        try:
            await env.close()
        except Exception as error:
            self._note([explain_error(error, is_survivable=True)])

    async def _compare_with_copy(
        self, first: EnvInstance, spaces: Spaces, outcomes: list[_Outcome]
    ) -> None:
        """Check that a second copy works beside the first, and with its seed gives `outcomes`."""
        second = self._new_instance(index=1, restarts=0)
        repeated: list[_Outcome] = []
        try:
            if await self._build(second) != spaces:
                raise validation.BadValue("has other spaces in its second copy")
            if second.base is first.base or await interferes(first, second):
                what = "shares its state with another copy in its process"
                self._note([Problem(what, _IF_STATE_IS_SHARED)])
                self._needs_processes = True
            else:
                await self._play(second, spaces, _COMPARED_STEPS, repeated)
        except Exception as error:
            problem = explain_error(error, is_survivable=True)
            if len(repeated) <= 1:  # It never took a step, so the first copy is probably the cause.
                what = f"fails beside another copy: it {problem.what}"
                problem = Problem(what, _IF_COPIES_COLLIDE, is_error=True)
            self._note([problem])
        await self._close(second)
        if not all(map(data_equivalence, outcomes, repeated)):
            self._note([Problem("plays differently with the same seed and actions", _IF_UNSEEDED)])

    async def _play(
        self, env: EnvInstance, spaces: Spaces, steps: int, outcomes: list[_Outcome]
    ) -> None:
        """Take random steps, and add the first results to `outcomes`. A bad value is only noted.

        However slow the env is, it gets one reset and one step.
        """
        policy = _random_policy(spaces)
        actions = validation.Actions(spaces.action)
        checked_copy = validation.Copier(spaces.observation)
        observation = validation.example(spaces.observation)
        deadline = monotonic() + SECONDS
        is_episode_over = True
        while steps and (monotonic() < deadline or len(outcomes) < 2):
            if is_episode_over:
                call = "reset"
                result = await self._timed_call(env, RESET, env.reset)
                raw_observation, _ = validation.reset_values(result)
                reward = 0.0
                is_episode_over = False
            else:
                call = "step"
                [action] = actions.split(policy.act(_as_rows(observation), (), True).action)
                result = await self._timed_call(env, STEP, env.step, action)
                raw_observation, reward, terminated, truncated, _ = validation.step_values(result)
                steps -= 1
                is_episode_over = bool(terminated or truncated)
                self._episodes += is_episode_over
            try:
                observation = checked_copy(raw_observation)
                reward = validation.as_reward(reward)
                problems.require_finite_reward(reward)
                if not is_joint(spaces.observation):
                    self._note(problems.check_result(env.env, call, result))
                self._note(problems.check_bounds(spaces, observation))
            except validation.BadValue as error:
                self._note([explain_error(error)])
            if len(outcomes) < _COMPARED_STEPS:
                outcomes.append(_Outcome(observation, reward))

    async def _timed_call(
        self, env: EnvInstance, kind: int, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Make a call into the env, and note how long it took and whether it computed or waited."""
        waits_before = _count_waits()
        cpu_before = process_time()
        began = monotonic()
        result = await env.call(kind, function, *arguments)
        self._durations[CALLS[kind]].append(monotonic() - began)
        if kind == STEP:
            self._cpu_seconds_in_steps += process_time() - cpu_before
            self._steps_that_waited += _count_waits() > waits_before
        return result

    @property
    def _steps(self) -> int:
        return len(self._durations["step"])

    def _note(self, found: Iterable[Problem]) -> None:
        """Keep one problem of each kind: the first warning, or the last error."""
        for problem in found:
            if problem.is_error or problem.kind not in self._problems:
                self._problems[problem.kind] = problem

    def _has_errors(self) -> bool:
        return any(problem.is_error for problem in self._problems.values())


def never_ends() -> Problem:
    """Return the problem of an env that has been played for `STEPS` in one episode."""
    return Problem(f"ended no episode in {STEPS:,} random steps", _IF_ENDLESS)


def _count_waits() -> int:
    """Count the times that this process has given up the CPU by itself, in order to wait."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def _random_policy(spaces: Spaces) -> Any:
    """Return a policy that acts at random within any mask, with the same seed each time."""
    if is_joint(spaces.observation):
        names = [agent_name(agent) for agent in split_spaces(spaces)]
        spaces = replace(spaces, policy_map=PolicyMap({name: name for name in names}, [], names))
    template = AgentTemplate(ModelSettings().model_dump(), {}, seed=0)
    kind: Any = RandomPolicy.of  # It only acts, so it is not a whole `Policy`.
    return build_policy(kind, template, spaces)


def _as_rows(observation: Tree) -> Rows:
    """Return the row of one stream in mid-episode, for the random policy to act on."""
    no = np.zeros(1, bool)
    return Rows(np.zeros(1, np.int64), observation, np.zeros(1), no, no, no)
