"""Run wrappers, which expect to call an env, for a caller who calls us instead.

They are put around an `_ExternalEnv`, whose `reset` and `step` return what the caller has given.
If what the wrappers make of an action can be predicted, the caller gets that prediction, and they
are stepped once the caller is back with the result. Otherwise an ordinary env loop runs them in a
thread, where the external env's `step` hands its action to the caller, and waits for the result.
"""

import copy
import threading
import traceback
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import ClipAction, RescaleAction

from asyncrl.data.spaces import Spaces
from asyncrl.deploy.messages import Action, Observation, Pending, StepResult
from asyncrl.deploy.spec import STATE, SessionSpec
from asyncrl.envs.awaited import KNOWN_RESETS, KNOWN_STEPS, has_coroutines
from asyncrl.envs.logs import split_logs
from asyncrl.envs.masks import WithMask
from asyncrl.envs.proxy_wrappers import ProxyWrapper, SpacesOnlyEnv
from asyncrl.envs.recipe import only_changes_actions, wrap
from asyncrl.envs.wrapper_statistics import FROZEN, load_statistics, of_observations
from asyncrl.envs.wrappers import DiscretizeHeads, SplitHead, lift_time_limits
from asyncrl.errors import UsageError
from asyncrl.stats.journal import Journal

_CLOSE = object()  # Tells the thread to end.
# These give the same answer when asked twice. A user's action wrapper may be noisy, or remember.
_PURE = ClipAction, DiscretizeHeads, RescaleAction, SplitHead


class _Closed(BaseException):
    """Unwinds the thread, through any wrapper that catches errors."""


class _Unavailable(AttributeError):
    """A wrapper wants what only a real env has. The text completes the sentence "it ..."."""


class WrappedLoop:
    """An env loop over one session's wrappers, which goes only as far as each `send` allows.

    `on_error` hears of each episode that could not be recorded.
    """

    def __init__(
        self, spec: SessionSpec, journal: Journal | None, on_error: Callable[[Exception], None]
    ) -> None:
        self._state = _ExternalState()
        external = _ExternalEnv(spec, self._state, self._wait_for_result)
        self._wrapped = _wrap(external, spec)
        self._wrappers = _list_wrappers(self._wrapped, external)
        lift_time_limits(self._wrapped)
        self._statistics = spec.wrapper_statistics
        loaded = self._load_statistics()
        missing = of_observations(self._statistics) - loaded
        if missing:
            raise UsageError(
                f"this policy was trained with {', '.join(sorted(missing))}, which lies within "
                "the env, or is missing from wrappers. Call load_policy(run).restore_wrappers(env) "
                "on your env, and give wrappers=[] and its observations."
            )
        env = self._wrapped
        self.reads_mask_from_info = False
        if spec.mask_key:
            env = WithMask(env, spec.mask_key)
            self.reads_mask_from_info = env.expect_mask()
        observation_space, _ = split_logs(env.observation_space)
        self.spaces = Spaces(observation_space, env.action_space)
        self._env = spec.watch.attach(
            _CallerEndsEpisodes(env, self._state), journal, on_error=on_error
        )
        self._is_in_episode = False

        self._is_predictable = all(
            type(wrapper) in _PURE or _only_reacts(type(wrapper)) for wrapper in self._wrappers
        )
        # If so, the policy's last action and its result are kept here, for a step in hindsight.
        self._action: Any = None
        self._result: StepResult
        # If not, the loop has a thread, which starts at the first `send`.
        self._thread = threading.Thread(
            target=copy_context().run, args=[self._run_thread], name="deployment", daemon=True
        )
        self._to_thread: SimpleQueue[Any] = SimpleQueue()
        self._from_thread: SimpleQueue[Pending | Exception] = SimpleQueue()

    def send(self, message: Any) -> Pending:
        """Give the loop the `StepResult` or the policy's action that it waits for.

        Return what it waits on next.
        """
        try:
            if self._is_predictable:
                return self._send_here(message)
            return self._send_to_thread(message)
        except AttributeError as error:
            refusal = self._blame_wrapper(error)
            if refusal is None:
                raise
            raise refusal from None

    def check_actions_pass(self) -> None:
        """Refuse wrappers under which the caller's action may not be the policy's."""
        for wrapper in self._wrappers:
            if not _only_reacts(type(wrapper)):
                raise UsageError(
                    f"the run's wrapper {type(wrapper).__name__} may change actions, so replay "
                    "can't store the one that was taken. Leave out action, or that wrapper."
                )

    def check_preview(self) -> None:
        """Refuse wrappers with which `preview` might be wrong."""
        for wrapper in self._wrappers:
            kind = wrapper.__class__
            if not (_only_reacts(kind) or only_changes_actions(kind)):
                raise _no_preview(kind)

    def preview(self, action: Any) -> Any:
        """Return what the caller would get for an action, without taking it."""
        for wrapper in self._wrappers:
            if not only_changes_actions(type(wrapper)):
                continue
            changed = wrapper.action(copy.deepcopy(action))
            if type(wrapper) not in _PURE:
                again = wrapper.action(copy.deepcopy(action))
                if not data_equivalence(changed, again, exact=True):
                    raise _no_preview(type(wrapper))
            action = changed
        return copy.deepcopy(action)

    def close(self) -> None:
        """End the thread, if there is one, and close the wrappers."""
        if self._thread.is_alive():
            self._to_thread.put(_CLOSE)
            self._thread.join()
        self._env.close()

    def _load_statistics(self) -> set[str]:
        """Give the wrappers the statistics of training, frozen. Return the names of those taken."""
        return load_statistics(self._wrapped, self._statistics | {FROZEN: True})

    def _blame_wrapper(self, error: AttributeError) -> UsageError | None:
        """Return the refusal of the wrapper that needed a real env, if `error` means that."""
        cause: BaseException = error
        while cause.__cause__:  # `get_wrapper_attr` puts an error of its own around ours.
            cause = cause.__cause__
        if not isinstance(cause, _Unavailable):
            return None
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for frame in reversed(frames):
            if frame.f_code.co_name == "get_wrapper_attr":
                continue  # That wrapper only passed another's question on.
            owner = frame.f_locals.get("self")
            if any(owner is wrapper for wrapper in self._wrappers):
                return _refusal(type(owner).__name__, str(cause))
        return None

    def _advance(self, message: Any) -> Observation:
        """Step the wrappers with the policy's action, or between episodes, reset with a result."""
        is_first = not self._is_in_episode
        if is_first:
            if self._statistics:
                self._load_statistics()  # `serve` may have taken up a newer checkpoint's.
            self._state.reset_result = message
            value, info = self._env.reset()
            reward = 0.0
        else:
            value, reward, _, _, info = self._env.step(message)
        is_last = self._state.terminated or self._state.truncated
        self._is_in_episode = not is_last
        return Observation(value, float(reward), is_first, info, is_last, self._state.terminated)

    def _wait_for_result(self, action: Any) -> StepResult:
        """Return the result of the caller's step with `action`. The external env calls this."""
        if self._is_predictable:
            return self._result
        result: StepResult = self._yield_to_caller(Action(action))
        return result

    def _send_here(self, message: Any) -> Pending:
        """`send`, with no thread: predict the caller's action, and step once its result is in."""
        if not isinstance(message, StepResult):
            self._action = message
            return Action(self.preview(message))
        self._result = message
        return self._advance(self._action if self._is_in_episode else message)

    def _send_to_thread(self, message: Any) -> Pending:
        if self._thread.ident is None:
            self._thread.start()
        self._to_thread.put(message)
        outcome = self._from_thread.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _run_thread(self) -> None:
        try:
            message = self._receive()
            while True:
                message = self._yield_to_caller(self._advance(message))
        except _Closed:
            pass
        except BaseException as error:
            failure = error if isinstance(error, Exception) else RuntimeError(repr(error))
            self._from_thread.put(failure)

    def _yield_to_caller(self, pending: Pending) -> Any:
        """In the thread, have `send` return `pending`, and wait for the next message."""
        self._from_thread.put(pending)
        return self._receive()

    def _receive(self) -> Any:
        message = self._to_thread.get()
        if message is _CLOSE:
            raise _Closed
        return message


@dataclass
class _ExternalState:
    """What the caller last said. As attributes of the env, wrappers might find and use these."""

    reset_result: StepResult | None = None
    """The start of an episode, until `reset` has returned it."""
    domain_state: Any = None
    terminated: bool = False
    truncated: bool = False


class _ExternalEnv(SpacesOnlyEnv):
    """Represents the caller's env to the wrappers. What it can't do raises `_Unavailable`."""

    def __init__(
        self, spec: SessionSpec, state: _ExternalState, step: Callable[[Any], StepResult]
    ) -> None:
        super().__init__(spec.bare)
        self.spec = EnvSpec("Deployment", max_episode_steps=spec.bare.time_limit)
        # These names are mangled, so that no wrapper finds them as it looks for a real env's.
        self.__state = state
        self.__step = step
        self.__render = spec.render
        setattr(self, STATE, lambda: state.domain_state)

    def reset(self, **arguments: Any) -> Any:
        state = self.__state
        result = state.reset_result
        if result is None:
            raise _Unavailable("resets the env by itself")
        state.reset_result = None
        state.domain_state = result.state
        state.terminated = state.truncated = False
        return result.observation, result.info

    def step(self, action: Any) -> Any:
        state = self.__state
        if state.terminated or state.truncated:
            raise _Unavailable("steps the env after its episode has ended")
        result = self.__step(action)
        state.domain_state = result.state
        state.terminated = result.terminated
        state.truncated = result.truncated
        return result.observation, result.reward, result.terminated, result.truncated, result.info

    def render(self) -> Any:
        if self.__render is None:
            raise _Unavailable("renders the env, and no render= was given")
        return self.__render(self.__state.domain_state)

    def __getattr__(self, name: str) -> Any:
        raise _Unavailable(f"reads the env's {name}")


class _CallerEndsEpisodes(ProxyWrapper):
    """Ends an episode when the caller says so, whatever a wrapper inside it thinks."""

    def __init__(self, env: Any, state: _ExternalState) -> None:
        super().__init__(env)
        self._external_state = state

    def step(self, action: Any) -> Any:
        observation, reward, _, _, info = self.env.step(action)
        state = self._external_state
        return observation, reward, state.terminated, state.truncated, info


def _wrap(env: Any, spec: SessionSpec) -> Any:
    """Put the spec's wrappers around `env`, refusing any that needs a real env or is async."""
    for wrapper, arguments in spec.wrappers:
        name = getattr(wrapper, "__name__", str(wrapper))
        try:
            env = wrap(env, wrapper, arguments)
        except UsageError:
            raise
        except Exception as error:
            raise _refusal(name, f"can't be built without the env ({error!r:.200})") from error
        if has_coroutines(env):
            raise _refusal(name, "is async")
    return env


def _list_wrappers(outermost: Any, external: _ExternalEnv) -> list[Any]:
    """Return the wrappers around `external`, outermost first. A factory may have added several.

    `layers_of` won't do, as it stops at a wrapper that has no `unwrapped`.
    """
    wrappers = []
    layer = outermost
    while layer is not external and layer is not None:
        wrappers.append(layer)
        layer = getattr(layer, "env", None)
    return wrappers


def _only_reacts(kind: Any) -> bool:
    """Say whether a wrapper is known to call the env once, with the action that it was given."""
    is_known = kind.step in KNOWN_STEPS and kind.reset in KNOWN_RESETS
    return is_known and not issubclass(kind, gymnasium.ActionWrapper)


def _no_preview(kind: type) -> UsageError:
    return UsageError(
        f"the wrapper {kind.__name__} shows what it makes of an action only by taking it, so "
        "there can be no candidates. Use act."
    )


def _refusal(name: str, reason: str) -> UsageError:
    return UsageError(
        f"the wrapper {name} can't work when the caller owns the loop: it {reason}. Give "
        "wrappers=[], and observations as the policy takes them."
    )
