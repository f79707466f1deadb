"""Find out whether two copies of an env in one process are really separate."""

import copy
from contextlib import suppress
from time import monotonic
from typing import Any

import anyio
from gymnasium.utils.env_checker import data_equivalence

from asyncrl.envs.generators import global_states, restore_global_states, seed_globals
from asyncrl.envs.heartbeat import RESET, STEP
from asyncrl.envs.instance import EnvInstance
from asyncrl.envs.joint import JointEnv
from asyncrl.envs.masks import add_mask, sample_allowed
from asyncrl.envs.module_state import CodeSurvey, is_mutable
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.envs.validation import reset_values, step_values
from asyncrl.errors import SharedCopies

# A trace has `_MOST_STEPS`, or as few as `_FEWEST_STEPS` if it takes over `_SECONDS`.
_MOST_STEPS = 20
_FEWEST_STEPS = 3
_SECONDS = 1.0
_REMEDY = "Set vectorize=async, which gives each copy a process."


def refuse_one_object(name: str, first: EnvInstance, second: EnvInstance) -> None:
    """Raise `SharedCopies` if two copies of the env called `name` are the same object."""
    if first.base is second.base:
        raise SharedCopies(
            f"{name} gives the same object for every copy, so each would undo the others' steps. "
            f"Build a new env in each call. Or: {_REMEDY}"
        )


class CopyTest:
    """Tests a worker's first two envs against each other, before their first episodes."""

    def __init__(self, recipe: EnvRecipe) -> None:
        self._recipe = recipe
        self._first: EnvInstance | None = None
        self._done = anyio.Event()

    async def join(self, instance: EnvInstance) -> None:
        """Enter a newly built env in the test, and raise `SharedCopies` if it fails.

        The first env to come waits for the second, whose task runs the test.
        """
        if self._done.is_set():
            return
        if self._first is None:
            self._first = instance
            if self._may_share_state(instance):
                await self._done.wait()
            self._done.set()
            return
        try:
            if await interferes(self._first, instance):
                raise SharedCopies(
                    f"copies of {self._recipe.name} in one process share a simulator: stepping one "
                    f"changes what another does. {_REMEDY} If they are separate after all, set "
                    "check_env=false."
                )
        finally:
            self._done.set()

    def give_up(self) -> None:
        """Cancel the test, as one of the two could not be built, and the other is not to wait."""
        self._done.set()

    def _may_share_state(self, instance: EnvInstance) -> bool:
        """Say whether copies have anything in common. If not, they are spared the test's steps."""
        values = self._recipe.config.values()
        is_given_mutable = any(
            is_mutable(value) for value in values if type(value) not in (dict, list)
        )
        survey = CodeSurvey([type(instance.base), self._recipe.creator()])
        return is_given_mutable or survey.may_share_state()


async def interferes(first: EnvInstance, second: EnvInstance) -> bool:
    """Say whether a few seeded steps of `first` repeat alone, but not while `second` is stepped.

    An env that fails here, or doesn't repeat itself, gets the benefit of the doubt.
    """
    states = global_states()
    try:
        with suppress(Exception):
            alone = await _trace(first)

            async def repeats(beside: EnvInstance | None) -> bool:
                return data_equivalence(alone, await _trace(first, beside, len(alone)))

            if await repeats(beside=second):
                return False
            # Twice in a row, since what `reset` leaves behind may make every other trace alike.
            is_repeatable = await repeats(beside=None) and await repeats(beside=None)
            return is_repeatable and not await repeats(beside=second)
        return False
    finally:
        restore_global_states(states)


async def _trace(
    env: EnvInstance, other: EnvInstance | None = None, length: int | None = None
) -> list[Any]:
    """Return the observations and rewards of `env` in `length` seeded steps.

    Without a `length`, it takes as many as there is time for. `other` steps in between.
    """
    seed_globals(env.context.seed)
    player = _Player(env, env.context.seed)
    other_player = _Player(other, env.context.seed + 1) if other else None
    trace: list[Any] = []
    deadline = monotonic() + _SECONDS
    while len(trace) < (length or _MOST_STEPS):
        trace.append(await player.step())
        if other_player:  # Sharing the global random generators does no harm.
            states = global_states()
            await other_player.step()
            restore_global_states(states)
        if not length and len(trace) >= _FEWEST_STEPS and monotonic() > deadline:
            break
    return trace


class _Player:
    """Plays seeded random actions beneath the wrappers, whose own state is to stay untouched."""

    def __init__(self, instance: EnvInstance, seed: int) -> None:
        self._is_joint = isinstance(instance.env, JointEnv)
        self._env = instance.env if self._is_joint else add_mask(instance.base, None)
        self._instance = instance
        self._seed = seed
        self._observation: Any = None
        self._actions: Any = None
        self._is_over = True

    async def step(self) -> Any:
        """Step, or reset if the episode is over. Return a copy of the observation and reward."""
        reward = 0.0
        if self._is_over:
            result = await self._instance.call(RESET, self._reset)
            self._observation, _ = reset_values(result)
            self._is_over = False
            self._actions = copy.deepcopy(self._env.action_space)
            self._actions.seed(self._seed)
            self._seed += 2
        else:
            result = await self._instance.call(STEP, self._env.step, self._choose())
            self._observation, reward, terminated, truncated, _ = step_values(result)
            self._is_over = terminated or truncated
        seen = self._observation["agents"] if self._is_joint else self._observation
        return copy.deepcopy((seen, reward))

    def _reset(self) -> Any:
        with self._instance.claiming_children():  # A simulator is often started by the first.
            return self._env.reset(seed=self._seed, **self._instance.reset_arguments())

    def _choose(self) -> Any:
        if not self._is_joint:
            return sample_allowed(self._actions, self._observation)
        observations = self._observation["agents"]
        return {key: sample_allowed(own, observations[key]) for key, own in self._actions.items()}
