"""Run wrappers, which expect to call an env, for a caller who calls us instead.

They are put around a puppet. If what they make of an action can be foretold, the caller is given
that, and they are stepped once the caller is back with the result. Otherwise an ordinary env loop
runs them in a thread, where the puppet's `step` hands over its action, and waits for the caller.
"""

import copy
import threading
import traceback
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import ClipAction, RescaleAction

from asyncrl.data.spaces import Spaces
from asyncrl.deploy.messages import Order, Question, Report, Turn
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

_CLOSE = object()
_LOOK_UP = "get_wrapper_attr"
# These give the same answer when asked twice. A user's action wrapper may be noisy, or remember.
_PURE = ClipAction, DiscretizeHeads, RescaleAction, SplitHead


class _Closed(BaseException):
    """Unwinds the thread, through any wrapper that catches errors."""


class _Unavailable(AttributeError):
    """The text completes the sentence "it ..."."""


class WrappedLoop:
    def __init__(
        self, plan: SessionSpec, journal: Journal | None, on_error: Callable[[Exception], None]
    ) -> None:
        """`on_error` hears of each episode that could not be recorded."""
        self._to_loop: SimpleQueue[Any] = SimpleQueue()
        self._to_caller: SimpleQueue[Turn | Exception] = SimpleQueue()
        self._world = _World()
        puppet = _Puppet(plan, self._world, self._await_result)
        env: Any = puppet
        self._wrappers: list[Any] = []
        for wrapper, arguments in plan.wrappers:
            name = getattr(wrapper, "__name__", str(wrapper))
            try:
                env = wrap(env, wrapper, arguments)
            except UsageError:
                raise
            except Exception as error:
                why = f"can't be built without the env ({error!r:.200})"
                raise _refusal(name, why) from error
            if has_coroutines(env):
                raise _refusal(name, "is async")
        layer: Any = env  # `layers_of` would stop at a wrapper that has no `unwrapped`.
        while layer is not puppet and layer is not None:  # A factory may have added several.
            self._wrappers.append(layer)
            layer = getattr(layer, "env", None)
        lift_time_limits(env)
        self._statistics = plan.wrapper_statistics
        self._load_statistics = partial(load_statistics, env)
        loaded = self._load_statistics(self._statistics | {FROZEN: True})
        if missing := of_observations(self._statistics) - loaded:
            raise UsageError(
                f"this policy was trained with {', '.join(sorted(missing))}, which lies within "
                "the env, or is missing from wrappers. Call load_policy(run).restore_wrappers(env) "
                "on your env, and give wrappers=[] and its observations."
            )
        self.reads_mask_from_info = False
        if plan.mask_key:
            env = WithMask(env, plan.mask_key)
            self.reads_mask_from_info = env.expect_mask()
        self.spaces = Spaces(split_logs(env.observation_space)[0], env.action_space)
        self._env = plan.watch.attach(_CallersEnd(env, self._world), journal, on_error=on_error)
        self._is_foretold = all(type(w) in _PURE or _only_reacts(type(w)) for w in self._wrappers)
        self._thread = threading.Thread(
            target=copy_context().run, args=[self._run], name="deployment", daemon=True
        )
        self._question: Question | None = None
        self._action: Any = None
        self._report: Report

    def send(self, news: Any) -> Turn:
        """Give the loop the report or the action that it waits for, and return its next turn."""
        try:
            return self._send_here(news) if self._is_foretold else self._send_to_thread(news)
        except AttributeError as error:
            cause: BaseException = error
            while cause.__cause__:  # `get_wrapper_attr` puts an error of its own around ours.
                cause = cause.__cause__
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            selves = [f.f_locals.get("self") for f in frames if f.f_code.co_name != _LOOK_UP]
            culprits = [own for own in selves if any(own is w for w in self._wrappers)]
            if not (isinstance(cause, _Unavailable) and culprits):
                raise
            raise _refusal(type(culprits[-1]).__name__, str(cause)) from None

    def check_preview(self) -> None:
        """Refuse wrappers with which `preview` might be wrong."""
        for kind in [wrapper.__class__ for wrapper in self._wrappers]:
            if not (_only_reacts(kind) or only_changes_actions(kind)):
                raise _no_preview(kind)

    def preview(self, action: Any) -> Any:
        """Return what the caller would get for an action, without taking it."""
        for wrapper in [own for own in self._wrappers if only_changes_actions(type(own))]:
            given, action = action, wrapper.action(copy.deepcopy(action))
            if type(wrapper) not in _PURE and not data_equivalence(
                action, wrapper.action(copy.deepcopy(given)), exact=True
            ):
                raise _no_preview(type(wrapper))
        return copy.deepcopy(action)

    def close(self) -> None:
        if self._thread.is_alive():
            self._to_loop.put(_CLOSE)
            self._thread.join()
        self._env.close()

    def _await_result(self, action: Any) -> Report:
        """The puppet's `step`."""
        return self._report if self._is_foretold else self._trade(Order(action))

    def _send_here(self, news: Any) -> Turn:
        if not isinstance(news, Report):
            self._action = news
            return Order(self.preview(news))
        self._report = news
        return self._advance(self._action if self._question else news)

    def _send_to_thread(self, news: Any) -> Turn:
        if self._thread.ident is None:
            self._thread.start()
        self._to_loop.put(news)
        if isinstance(turn := self._to_caller.get(), Exception):
            raise turn
        return turn

    def _run(self) -> None:
        try:
            news = self._receive()
            while True:
                news = self._trade(self._advance(news))
        except _Closed:
            pass
        except BaseException as error:
            failure = error if isinstance(error, Exception) else RuntimeError(repr(error))
            self._to_caller.put(failure)

    def _trade(self, turn: Turn) -> Any:
        self._to_caller.put(turn)
        return self._receive()

    def _receive(self) -> Any:
        if (news := self._to_loop.get()) is _CLOSE:
            raise _Closed
        return news

    def _advance(self, news: Any) -> Question | None:
        """Step with the action that answers the last question, or else reset with a report."""
        if self._question:
            observation, reward, _, _, info = self._env.step(news)
        else:
            if self._statistics:
                self._load_statistics(self._statistics | {FROZEN: True})
            self._world.opening, reward = news, 0.0
            observation, info = self._env.reset()
        question = Question(observation, float(reward), self._question is None, info)
        self._question = None if any(self._world.end) else question
        return self._question


@dataclass
class _World:
    """The caller's side. It is kept off the puppet, where wrappers would take it for the env's."""

    opening: Report | None = None
    state: Any = None
    end: tuple[bool, bool] = (False, False)


class _Puppet(SpacesOnlyEnv):
    def __init__(self, plan: SessionSpec, world: _World, play: Callable[[Any], Report]) -> None:
        super().__init__(plan.bare)
        self.spec = EnvSpec("Deployment", max_episode_steps=plan.bare.time_limit)
        self.__world, self.__play, self.__render = world, play, plan.render
        setattr(self, STATE, lambda: world.state)

    def reset(self, **arguments: Any) -> Any:
        if (report := (world := self.__world).opening) is None:
            raise _Unavailable("resets the env by itself")
        world.opening, world.state, world.end = None, report.state, (False, False)
        return report.observation, report.info

    def step(self, action: Any) -> Any:
        if any((world := self.__world).end):
            raise _Unavailable("steps the env after its episode has ended")
        report = self.__play(action)
        world.state, world.end = report.state, (report.terminated, report.truncated)
        return report[:5]

    def render(self) -> Any:
        if self.__render is None:
            raise _Unavailable("renders the env, and no render= was given")
        return self.__render(self.__world.state)

    def __getattr__(self, name: str) -> Any:
        raise _Unavailable(f"reads the env's {name}")


class _CallersEnd(ProxyWrapper):
    """An episode ends when the caller says so, whatever a wrapper thinks."""

    def __init__(self, env: Any, world: _World) -> None:
        super().__init__(env)
        self._world = world

    def step(self, action: Any) -> Any:
        observation, reward, _, _, info = self.env.step(action)
        return observation, reward, *self._world.end, info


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
