"""Wrap and inspect any env, whether Gymnasium's or PettingZoo's, plain or coroutine."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from asyncrl.data.spaces import Spaces


class ProxyWrapper:
    """A wrapper for any kind of env, which forwards every attribute that it lacks.

    It adds no public names, which would hide the env's.
    """

    def __init__(self, env: Any) -> None:
        self.env = env

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):  # As when a copy is being made.
            raise AttributeError(name)
        return getattr(self.env, name)

    def close(self) -> Any:
        return self.env.close() if hasattr(self.env, "close") else None


class SpacesOnlyEnv(gymnasium.Env[Any, Any]):
    """An env that has spaces and nothing else, for a wrapper to be built around."""

    def __init__(self, spaces: Spaces) -> None:
        self.observation_space = spaces.observation
        self.action_space = spaces.action


def then(result: Any, react: Callable[[Any], None]) -> Any:
    """Return `result`, and have `react` see it first: now, or when it has been awaited."""
    if type(result) is tuple or not inspect.isawaitable(result):
        react(result)
        return result

    async def when_awaited() -> Any:
        value = await result
        react(value)
        return value

    return when_awaited()


def changed(result: Any, change: Callable[[Any], Any]) -> Any:
    """Return `change(result)`: now, or as an awaitable if `result` is one."""
    if type(result) is tuple or not inspect.isawaitable(result):
        return change(result)

    async def when_awaited() -> Any:
        return change(await result)

    return when_awaited()


def layers_of(env: Any) -> Iterator[Any]:
    """Yield each wrapper, from the outermost, and then the base env."""
    yield env
    while getattr(env, "unwrapped", env) is not env and hasattr(env, "env"):
        env = env.env
        yield env
    if getattr(env, "unwrapped", env) is not env:
        yield env.unwrapped


def has_many_agents(env: Any) -> bool:
    """Say whether `env` is PettingZoo's, whose spaces are methods that take an agent."""
    return callable(getattr(env, "observation_space", None))


def takes_turns(env: Any) -> bool:
    """Say whether `env` is one of PettingZoo's turn-based (AEC) envs."""
    names = ("observation_space", "last", "observe")
    return all(callable(getattr(env, name, None)) for name in names)
