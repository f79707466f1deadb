"""`open_deployment` and its blocking twin. See docs/deployment.md."""

import inspect
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import anyio.lowlevel
import numpy as np

from asyncrl.config.layers import Layer, check, merge
from asyncrl.data import Decision, Rows
from asyncrl.data.protocols import check_decision
from asyncrl.data.trees import Array, Tree, as_array, tree_get, tree_map
from asyncrl.deploy.messages import Order, Question, Report, Turn
from asyncrl.deploy.session import Session
from asyncrl.deploy.spec import SessionSettings, find_policy, resolve_session
from asyncrl.envs.validation import Actions
from asyncrl.errors import RunFailed, UsageError
from asyncrl.nets.policy import DensePolicy, NumPyPolicy
from asyncrl.stats.faults import FaultLog
from asyncrl.stats.journal import HOOK, Journal
from asyncrl.storage.load_policy import TrainedPolicy

Calls = Generator[Any, Any, Any]
"""Yields what each call of the policy returned, and gets it back, awaited if need be."""
MAX_CANDIDATES = 1 << 16
_GOES_ON = False, False


class DeploymentSettings(SessionSettings):
    to_observation: Callable[[Any], Any] | None = None
    to_action: Callable[[Any, Any], Any] | None = None
    render: Callable[[Any], Any] | None = None
    observation_space: Any = None
    action_space: Any = None


class Candidate(NamedTuple):
    action: Any
    probability: float


@dataclass(frozen=True)
class DeployedRows(Rows):
    """A deployed policy also gets the caller's own state, for its one row."""

    domain_states: list[Any] | None = None


@dataclass
class _Offer:
    candidates: list[Candidate]
    actions: list[Any]  # As the policy has them.
    events: dict[str, Array]
    taken: int = 0


class _Deployment:
    """All but the waiting, in which alone the two kinds differ."""

    def __init__(self, policy: Any, given: Mapping[str, Any]) -> None:
        layers = [Layer("the arguments", given)]
        settings = check(DeploymentSettings, merge(layers), layers)
        self._settings = settings
        policy = find_policy(policy, settings)
        plan = resolve_session(policy, settings, given)
        self._session, self._explore = Session(plan, FaultLog().add), plan.explore
        setattr(self, HOOK, self._session.journal)
        self._policy: Any = policy.inner if isinstance(policy, TrainedPolicy) else policy
        self._actions = Actions(self._session.spaces.action)
        self._memory: Tree = ()
        self._is_checked = self._is_busy = self._is_closed = False
        self._failure: BaseException | None = None
        self._offer: _Offer | None = None

    @property
    def journal(self) -> Journal:
        if self._session.journal is None:
            raise UsageError("this deployment keeps no journal. Give it statistics= or monitor=.")
        return self._session.journal

    def take(self, candidate: Candidate) -> None:
        """Say which of the last candidates was carried out, if it was not the first."""
        offered = self._offer.candidates if self._offer else []
        places = [place for place, own in enumerate(offered) if own is candidate]
        if not (self._offer and places):
            raise UsageError("take needs one of the candidates that the last call returned.")
        self._offer.taken = places[0]

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._session.close()

    def _check(self, state: Any, reward: Any, info: Any, end: tuple[bool, bool]) -> Report:
        if self._is_closed:
            raise UsageError("this deployment is closed. Use it inside its `with` block.")
        if self._failure:
            raise RunFailed(
                f"an earlier call of this deployment ended with {self._failure!r:.200}, which "
                "lost its place in the episode. Open another."
            ) from self._failure
        if self._is_busy:
            raise UsageError("a deployment follows one episode at a time. Open one for each.")
        convert = self._settings.to_observation
        return self._session.check(convert(state) if convert else state, reward, info, state, end)

    def _check_count(self, k: Any) -> int:
        if not (isinstance(k, int | np.integer) and 1 <= k <= MAX_CANDIDATES):
            raise UsageError(f"k can't be {k!r}: give a whole number from 1 to {MAX_CANDIDATES:,}.")
        if isinstance(self._policy, DensePolicy) and not self._policy.heads.has_options:
            raise UsageError("this policy gives no candidates: they need a discrete head. Use act.")
        if not hasattr(self._policy, "candidates"):
            raise UsageError(f"a {type(self._policy).__name__} has no candidates method. Use act.")
        self._session.check_preview()
        return int(k)

    def _play(self, report: Report, k: int | None) -> Calls:
        self._is_busy = True
        try:
            if offer := self._offer:
                self._offer = None
                self._session.choose(offer.actions[offer.taken], offer.events)
            turn: Turn = self._session.report(report)
            while isinstance(turn, Question):
                decision = yield self._ask(turn, report.state, k)
                if k:
                    return self._make_offer(decision, k, report.state)
                if not self._is_checked:
                    decision = check_decision(decision, self._session.spaces.action, 1)
                    self._is_checked = isinstance(self._policy, NumPyPolicy)
                self._memory = decision.state
                turn = self._session.choose(
                    self._actions.split(decision.action)[0], decision.events
                )
            return self._convert(turn.action, report.state) if isinstance(turn, Order) else None
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self._is_busy = False

    def _ask(self, question: Question, state: Any, k: int | None) -> Any:
        if question.is_first:
            initial = getattr(self._policy, "initial_state", lambda count: ())(1)
            self._memory = tree_map(as_array, initial)
        flags = np.array([[question.is_first], [False], [False]])
        numbers = np.zeros(1, np.int64), question.observation, np.array([question.reward])
        rows = DeployedRows(*numbers, flags[0], flags[1], flags[2], [question.info], [state])
        if k:
            return self._policy.candidates(rows, self._memory, k)
        return self._policy.act(rows, self._memory, self._explore)

    def _make_offer(self, decision: Any, k: int, state: Any) -> list[Candidate]:
        probabilities = getattr(decision, "extras", {}).get("probability", ())
        if not len(probabilities):
            raise UsageError(
                "candidates must return Decision(actions, state, {'probability': probabilities})."
            )
        checked = check_decision(
            replace(decision, events={}), self._session.spaces.action, len(probabilities)
        )
        order = np.argsort(-np.asarray(probabilities), kind="stable")[:k]
        actions = self._actions.split(tree_get(checked.action, order))
        candidates = [
            Candidate(
                self._convert(self._session.preview(action), state), float(probabilities[place])
            )
            for action, place in zip(actions, order, strict=True)
        ]
        self._memory, self._offer = decision.state, _Offer(candidates, actions, decision.events)
        return list(candidates)

    def _convert(self, action: Any, state: Any) -> Any:
        convert = self._settings.to_action
        return convert(action, state) if convert else action


class Deployment(_Deployment):
    """Follows one episode after another. After an error in the policy, every call raises."""

    async def act(self, state: Any, reward: float | None = None, info: Any = None) -> Any:
        """Return the action for `state`. `reward` is that of the last action, if there was one."""
        return await self._call(state, reward, info, _GOES_ON, None)

    async def candidates(
        self, state: Any, reward: float | None = None, info: Any = None, *, k: int
    ) -> list[Candidate]:
        """In place of `act`, return the `k` best actions, or all that are allowed if fewer."""
        return list(await self._call(state, reward, info, _GOES_ON, self._check_count(k)))

    async def finish(
        self, state: Any, reward: float | None = None, *, truncated: bool = False, info: Any = None
    ) -> None:
        """End the episode with its last transition. The next `act` begins another."""
        await self._call(state, reward, info, (not truncated, bool(truncated)), None)

    async def _call(
        self, state: Any, reward: Any, info: Any, end: tuple[bool, bool], k: int | None
    ) -> Any:
        await anyio.lowlevel.checkpoint()
        calls = self._play(self._check(state, reward, info, end), k)
        try:
            result = next(calls)
            while True:
                try:
                    result = result if type(result) is Decision else await _awaited(result)
                except BaseException as error:
                    calls.throw(error)
                result = calls.send(result)
        except StopIteration as stop:
            return stop.value


class BlockingDeployment(_Deployment):
    """`Deployment`, for a program with no event loop."""

    def act(self, state: Any, reward: float | None = None, info: Any = None) -> Any:
        return self._call(state, reward, info, _GOES_ON, None)

    def candidates(
        self, state: Any, reward: float | None = None, info: Any = None, *, k: int
    ) -> list[Candidate]:
        return list(self._call(state, reward, info, _GOES_ON, self._check_count(k)))

    def finish(
        self, state: Any, reward: float | None = None, *, truncated: bool = False, info: Any = None
    ) -> None:
        self._call(state, reward, info, (not truncated, bool(truncated)), None)

    def _call(
        self, state: Any, reward: Any, info: Any, end: tuple[bool, bool], k: int | None
    ) -> Any:
        calls = self._play(self._check(state, reward, info, end), k)
        try:
            result = next(calls)
            while not inspect.iscoroutine(result):
                result = calls.send(result)
        except StopIteration as stop:
            return stop.value
        result.close()
        return calls.throw(UsageError("this policy is async. Use open_deployment."))


@asynccontextmanager
async def open_deployment(policy: Any, **settings: Any) -> AsyncIterator[Deployment]:
    """Put a policy, or a run's, into a loop that the caller owns."""
    with closing(Deployment(policy, settings)) as deployment:
        yield deployment


@contextmanager
def open_blocking_deployment(policy: Any, **settings: Any) -> Iterator[BlockingDeployment]:
    """`open_deployment`, for a program with no event loop."""
    with closing(BlockingDeployment(policy, settings)) as deployment:
        yield deployment


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
