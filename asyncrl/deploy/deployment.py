"""Deployments, which put a policy into a loop that the caller owns. See docs/deployment.md."""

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
from asyncrl.deploy.messages import Action, Observation, StepResult
from asyncrl.deploy.session import Session
from asyncrl.deploy.spec import SessionSettings, find_policy, resolve_session
from asyncrl.envs.validation import Actions
from asyncrl.errors import RunFailed, UsageError
from asyncrl.nets.policy import DensePolicy, NumPyPolicy
from asyncrl.stats.faults import FaultLog
from asyncrl.stats.journal import HOOK, Journal
from asyncrl.storage.load_policy import TrainedPolicy

PolicyCalls = Generator[Any, Any, Any]
"""Yields what each call of the policy returned, and is sent it back, awaited if need be."""
MAX_CANDIDATES = 1 << 16


class DeploymentSettings(SessionSettings):
    """The settings of a deployment, which docs/deployment.md describes."""

    to_observation: Callable[[Any], Any] | None = None
    to_action: Callable[[Any, Any], Any] | None = None
    render: Callable[[Any], Any] | None = None
    observation_space: Any = None
    action_space: Any = None


class Candidate(NamedTuple):
    """An action that the caller may carry out, and how likely the policy was to choose it."""

    action: Any
    probability: float


@dataclass(frozen=True)
class DeployedRows(Rows):
    """The one row that a deployed policy acts on, along with the caller's own state."""

    domain_states: list[Any] | None = None


@dataclass
class _Offer:
    """The candidates of the last call. The session hears which was taken at the next call."""

    candidates: list[Candidate]
    actions: list[Any]
    """The same actions as the policy gave them, before any wrapper or `to_action`."""
    events: dict[str, Array]
    taken: int = 0


class _Deployment:
    """The work of a deployment. Its two subclasses differ only in how they wait for the policy."""

    def __init__(self, policy: Any, arguments: Mapping[str, Any]) -> None:
        layers = [Layer("the arguments", arguments)]
        settings = check(DeploymentSettings, merge(layers), layers)
        policy = find_policy(policy, settings)
        spec = resolve_session(
            policy,
            settings,
            observation_space=arguments.get("observation_space"),
            action_space=arguments.get("action_space"),
            render=arguments.get("render"),
        )
        self._settings = settings
        self._explore = spec.explore
        self._session = Session(spec, FaultLog().add)
        setattr(self, HOOK, self._session.journal)  # That is where `asyncrl.emit` looks.
        self._policy: Any = policy.inner if isinstance(policy, TrainedPolicy) else policy
        self._actions = Actions(self._session.spaces.action)
        self._memory: Tree = ()
        self._checks_decisions = True
        self._is_busy = False
        self._is_closed = False
        self._failure: BaseException | None = None
        self._offer: _Offer | None = None

    @property
    def journal(self) -> Journal:
        """The events and statistics of this deployment's episodes."""
        if self._session.journal is None:
            raise UsageError("this deployment keeps no journal. Give it statistics= or monitor=.")
        return self._session.journal

    def take(self, candidate: Candidate) -> None:
        """Say which of the last candidates was carried out, if it was not the first."""
        if self._offer:
            for index, offered in enumerate(self._offer.candidates):
                if offered is candidate:
                    self._offer.taken = index
                    return
        raise UsageError("take needs one of the candidates that the last call returned.")

    def close(self) -> None:
        """Close the wrappers and any recorder. Leaving the `with` block does this."""
        if not self._is_closed:
            self._is_closed = True
            self._session.close()

    def _check_call(
        self, state: Any, reward: Any, info: Any, terminated: bool, truncated: bool
    ) -> StepResult:
        """Return the caller's values once checked, or raise an error that changes nothing."""
        if self._is_closed:
            raise UsageError("this deployment is closed. Use it inside its `with` block.")
        if self._failure:
            raise RunFailed(
                f"an earlier call of this deployment ended with {self._failure!r:.200}, which "
                "lost its place in the episode. Open another."
            ) from self._failure
        if self._is_busy:
            raise UsageError("a deployment follows one episode at a time. Open one for each.")
        to_observation = self._settings.to_observation
        observation = to_observation(state) if to_observation else state
        return self._session.check(
            observation, reward, info, state=state, terminated=terminated, truncated=truncated
        )

    def _check_candidates(self, k: Any) -> int:
        """Return `k` as an int, or raise `UsageError` if there can't be that many candidates."""
        if not (isinstance(k, int | np.integer) and 1 <= k <= MAX_CANDIDATES):
            raise UsageError(f"k can't be {k!r}: give a whole number from 1 to {MAX_CANDIDATES:,}.")
        if isinstance(self._policy, DensePolicy) and not self._policy.heads.has_options:
            raise UsageError("this policy gives no candidates: they need a discrete head. Use act.")
        if not hasattr(self._policy, "candidates"):
            raise UsageError(f"a {type(self._policy).__name__} has no candidates method. Use act.")
        self._session.check_preview()
        return int(k)

    def _advance(self, result: StepResult, k: int | None) -> PolicyCalls:
        """Take the episode one step on. Return the action, `k` candidates, or None at its end.

        This is a generator, so that one piece of code serves blocking and async callers alike.
        """
        self._is_busy = True
        try:
            offer = self._offer
            if offer:
                self._offer = None
                self._session.apply_action(offer.actions[offer.taken], offer.events)
            pending = self._session.observe(result)
            while isinstance(pending, Observation) and not pending.is_last:
                decision = yield self._call_policy(pending, result.state, k)
                if k:
                    return self._make_offer(decision, k, result.state)
                if self._checks_decisions:
                    decision = check_decision(decision, self._session.spaces.action, 1)
                    # Our own policies need only their first decision checked.
                    self._checks_decisions = not isinstance(self._policy, NumPyPolicy)
                self._memory = decision.state
                [action] = self._actions.split(decision.action)
                pending = self._session.apply_action(action, decision.events)
            if isinstance(pending, Action):
                return self._convert_action(pending.value, result.state)
            return None
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self._is_busy = False

    def _call_policy(self, observation: Observation, state: Any, k: int | None) -> Any:
        """Return what the policy's `act` does, or with `k` its `candidates`, unawaited."""
        if observation.is_first:
            initial_state = getattr(self._policy, "initial_state", None)
            self._memory = tree_map(as_array, initial_state(1)) if initial_state else ()
        rows = DeployedRows(
            streams=np.zeros(1, np.int64),
            observation=observation.value,
            reward=np.array([observation.reward]),
            is_first=np.array([observation.is_first]),
            is_last=np.zeros(1, bool),
            is_terminal=np.zeros(1, bool),
            infos=[observation.info],
            domain_states=[state],
        )
        if k:
            return self._policy.candidates(rows, self._memory, k)
        return self._policy.act(rows, self._memory, self._explore)

    def _make_offer(self, decision: Any, k: int, state: Any) -> list[Candidate]:
        """Return the `k` likeliest of the policy's candidates, and remember them for `take`."""
        probabilities = getattr(decision, "extras", {}).get("probability", ())
        if not len(probabilities):
            raise UsageError(
                "candidates must return Decision(actions, state, {'probability': probabilities})."
            )
        # The events are for the one row, and not for each candidate.
        checked = check_decision(
            replace(decision, events={}), self._session.spaces.action, len(probabilities)
        )
        best = np.argsort(-np.asarray(probabilities), kind="stable")[:k]
        actions = self._actions.split(tree_get(checked.action, best))
        candidates = []
        for action, index in zip(actions, best, strict=True):
            converted = self._convert_action(self._session.preview(action), state)
            candidates.append(Candidate(converted, float(probabilities[index])))
        self._memory = decision.state
        self._offer = _Offer(candidates, actions, decision.events)
        return list(candidates)

    def _convert_action(self, action: Any, state: Any) -> Any:
        to_action = self._settings.to_action
        return to_action(action, state) if to_action else action


class Deployment(_Deployment):
    """A policy in an async loop of the caller's, following one episode after another.

    After an error in the policy, every call raises.
    """

    async def act(self, state: Any, reward: float | None = None, info: Any = None) -> Any:
        """Return the action for `state`. `reward` is that of the last action, if there was one."""
        return await self._call(state, reward, info)

    async def candidates(
        self, state: Any, reward: float | None = None, info: Any = None, *, k: int
    ) -> list[Candidate]:
        """In place of `act`, return the `k` best actions, or all that are allowed if fewer."""
        return list(await self._call(state, reward, info, k=self._check_candidates(k)))

    async def finish(
        self, state: Any, reward: float | None = None, *, truncated: bool = False, info: Any = None
    ) -> None:
        """End the episode with its last transition. The next `act` begins another."""
        await self._call(state, reward, info, terminated=not truncated, truncated=bool(truncated))

    async def _call(
        self,
        state: Any,
        reward: Any,
        info: Any,
        *,
        terminated: bool = False,
        truncated: bool = False,
        k: int | None = None,
    ) -> Any:
        """Run `_advance` to its end, awaiting the policy if it is async."""
        await anyio.lowlevel.checkpoint()
        calls = self._advance(self._check_call(state, reward, info, terminated, truncated), k)
        try:
            returned = next(calls)
            while True:
                # The first test is much the cheaper, and nearly always settles it.
                if type(returned) is not Decision and inspect.isawaitable(returned):
                    try:
                        returned = await returned
                    except BaseException as error:
                        calls.throw(error)  # Which notes the failure, and raises it.
                returned = calls.send(returned)
        except StopIteration as stop:
            return stop.value


class BlockingDeployment(_Deployment):
    """The same as `Deployment`, for a program with no event loop. Its policy can't be async."""

    def act(self, state: Any, reward: float | None = None, info: Any = None) -> Any:
        """Return the action for `state`. `reward` is that of the last action, if there was one."""
        return self._call(state, reward, info)

    def candidates(
        self, state: Any, reward: float | None = None, info: Any = None, *, k: int
    ) -> list[Candidate]:
        """In place of `act`, return the `k` best actions, or all that are allowed if fewer."""
        return list(self._call(state, reward, info, k=self._check_candidates(k)))

    def finish(
        self, state: Any, reward: float | None = None, *, truncated: bool = False, info: Any = None
    ) -> None:
        """End the episode with its last transition. The next `act` begins another."""
        self._call(state, reward, info, terminated=not truncated, truncated=bool(truncated))

    def _call(
        self,
        state: Any,
        reward: Any,
        info: Any,
        *,
        terminated: bool = False,
        truncated: bool = False,
        k: int | None = None,
    ) -> Any:
        """Run `_advance` to its end, or fail the deployment if the policy proves to be async."""
        calls = self._advance(self._check_call(state, reward, info, terminated, truncated), k)
        try:
            returned = next(calls)
            while not inspect.iscoroutine(returned):
                returned = calls.send(returned)
        except StopIteration as stop:
            return stop.value
        returned.close()
        return calls.throw(UsageError("this policy is async. Use open_deployment."))


@asynccontextmanager
async def open_deployment(policy: Any, **settings: Any) -> AsyncIterator[Deployment]:
    """Put a policy, or a run's, into a loop that the caller owns."""
    with closing(Deployment(policy, settings)) as deployment:
        yield deployment


@contextmanager
def open_blocking_deployment(policy: Any, **settings: Any) -> Iterator[BlockingDeployment]:
    """Do as `open_deployment` does, for a program with no event loop."""
    with closing(BlockingDeployment(policy, settings)) as deployment:
        yield deployment
