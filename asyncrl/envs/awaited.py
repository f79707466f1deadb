"""Make Gymnasium's wrappers, which expect plain methods, work around a coroutine env."""

import inspect
from typing import Any

from gymnasium import ActionWrapper, ObservationWrapper, RewardWrapper, Wrapper, wrappers

from asyncrl.errors import UsageError

# Each of these calls the env within exactly once, with the arguments that it was given.
_CALL_ONCE = (
    Wrapper,
    ObservationWrapper,
    RewardWrapper,
    wrappers.FrameStackObservation,
    wrappers.NormalizeReward,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeAwareObservation,
    wrappers.TimeLimit,
)
KNOWN_STEPS = {kind.step for kind in (*_CALL_ONCE, ActionWrapper)}
KNOWN_RESETS = {kind.reset for kind in _CALL_ONCE}
"""The plain `step` and `reset` methods that are safe around a coroutine env."""


def has_coroutines(env: Any) -> bool:
    """Say whether an env, or its class, itself defines `async def step` or `async def reset`."""
    methods = (
        getattr(owner, name, None) for owner in (env, type(env)) for name in ("step", "reset")
    )
    return any(map(inspect.iscoroutinefunction, methods))


def adapt_wrappers(env: Any) -> Any:
    """Return `env`, with each plain wrapper that lies around a coroutine env made async."""
    if not isinstance(env, Wrapper):
        return env
    env.env = adapt_wrappers(env.env)
    if not has_coroutines(env.env):
        return env
    kind = type(env)
    for method, known in ((kind.step, KNOWN_STEPS), (kind.reset, KNOWN_RESETS)):
        if not (method in known or inspect.iscoroutinefunction(method)):
            raise UsageError(
                f"the wrapper {kind.__name__} can't apply to a coroutine env: its "
                f"{method.__name__} doesn't await. Use a time limit, a transform of observations, "
                "actions or rewards, or a wrapper whose own step and reset are async."
            )
    return _Awaiting(env)


class _Awaiting(Wrapper[Any, Any, Any, Any]):
    """Makes a plain wrapper async.

    It awaits the env within the wrapper first, and then calls the wrapper, whose own call of that
    env is answered with the result.
    """

    def __init__(self, wrapper: Wrapper[Any, Any, Any, Any]) -> None:
        super().__init__(wrapper)
        self._replay = wrapper.env = _ResultReplay(wrapper.env)

    async def reset(self, **arguments: Any) -> Any:  # type: ignore[override]
        if not inspect.iscoroutinefunction(self.env.reset):
            self._replay.results.append(await _awaited(self._replay.env.reset(**arguments)))
        return await _awaited(self.env.reset(**arguments))

    async def step(self, action: Any) -> Any:  # type: ignore[override]
        wrapper: Any = self.env
        if type(wrapper).step is ActionWrapper.step:
            return await _awaited(self._replay.env.step(wrapper.action(action)))
        if not inspect.iscoroutinefunction(wrapper.step):
            self._replay.results.append(await _awaited(self._replay.env.step(action)))
        return await _awaited(wrapper.step(action))


class _ResultReplay(Wrapper[Any, Any, Any, Any]):
    """Lies just within a plain wrapper, and answers its call with the result that was awaited."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.results: list[Any] = []

    def reset(self, **arguments: Any) -> Any:
        return self.results.pop() if self.results else self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        return self.results.pop() if self.results else self.env.step(action)


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
