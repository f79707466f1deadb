"""A worker's envs: how each is built, queried and closed, whichever way they are stepped."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from asyncrl.concurrency import Bell
from asyncrl.data.protocols import events_of_row
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces, is_numeric, leaves
from asyncrl.data.trees import Array, Tree
from asyncrl.envs.attributes import Query
from asyncrl.envs.columns import RowColumns
from asyncrl.envs.context import EnvContext
from asyncrl.envs.copies import CopyTest, refuse_one_object
from asyncrl.envs.heartbeat import RELEASE_WITHIN, RESET, Heartbeat
from asyncrl.envs.instance import EnvInstance
from asyncrl.envs.logs import split_logs
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.envs.validation import Actions
from asyncrl.envs.watch import Findings
from asyncrl.errors import UsageError
from asyncrl.stats.utilisation import Utilisation


class Released(Exception):
    """Raised in place of a step, to close an env and release its instance to an evaluation.

    It is no fault.
    """


@dataclass(eq=False)
class EnvHandle:
    """Stands for one env object, however often that is rebuilt.

    It has one slot, unless it is a vector env.
    """

    name: str
    slots: range
    instance: EnvInstance = field(init=False)
    error: Exception | None = None
    """The failure of its last step, which its task has yet to raise."""
    jobs: deque[Callable[[], Awaitable[None]]] = field(default_factory=deque)
    """What its task is to do next. A query waits here while the env is being rebuilt."""
    bell: Bell = field(default_factory=Bell)
    is_down: bool = False
    """Whether it may be a long time coming back, and so is not waited for."""

    @property
    def span(self) -> slice:
        """Its slots, as an index into arrays that have an entry for each slot."""
        return slice(self.slots.start, self.slots.stop)

    def add_job(self, job: Callable[[], Awaitable[None]]) -> None:
        """Give the env's task a job, to be done after those that it has."""
        self.jobs.append(job)
        self.bell.ring()


class EnvGroup(ABC):
    """All the envs of one worker. Subclasses say how they are stepped.

    Each env handle has a task, which calls `start`, `keep` and `close`. Another task calls `step`
    with actions, and then `collect` to learn which slots have a new row in `columns`.
    """

    def __init__(self, spec: EnvGroupSpec, heartbeat: Heartbeat, handles: list[EnvHandle]) -> None:
        self.spec = spec
        self.handles = handles
        self.bell = Bell()
        """Rung when a step in an env's own task has ended."""
        self.columns = RowColumns(spec, heartbeat)
        self.findings = Findings()
        self.utilisation = Utilisation()
        self.spaces: Spaces | None = None
        self.overlaps = False
        """Whether the envs step at the same time, each at its own pace."""
        self.assigned: dict[str, dict[int, Any]] = defaultdict(dict)
        """The attributes that were set, by name and by the env's index."""
        self.stepped: list[int] = []
        """The slots whose steps have ended, and wait for `collect`."""
        self.busy: set[int] = set()
        """The slots that have been given an action, and have no row for it yet."""
        self._errors: dict[int, Exception] = {}
        self._handle_of = [handle for handle in handles for _ in handle.slots]
        self._heartbeat = heartbeat
        self._has_ended_since_request = np.zeros(len(spec.indices), bool)
        self._first_built: EnvInstance | None = None
        self._copy_test = None
        if spec.recipe.check_env and len(handles) > 1 and not heartbeat.builds.any():
            self._copy_test = CopyTest(spec.recipe)

    async def start(self, handle: EnvHandle) -> None:
        """Build and reset an env, with a seed that it has not had. Follow with `close`."""
        spec = self.spec
        slots = np.array(handle.slots)
        indices = spec.indices[handle.span]
        restarts = int(self._heartbeat.builds[slots[0]])
        self._heartbeat.builds[slots] += 1
        seed = derive_seed(spec.seed, "env", indices[0] - spec.first_seeded, restarts)
        context = EnvContext(
            index=indices[0],
            worker=spec.worker,
            restarts=restarts,
            seed=seed,
            evaluation=spec.evaluation,
        )
        handle.instance = EnvInstance(spec, context, self._heartbeat)
        handle.error = None
        copy_test = self._copy_test if slots[0] < 2 and not restarts else None
        try:
            await self._build(handle, indices)
        except BaseException:
            if copy_test:
                copy_test.give_up()
            raise
        if copy_test:
            await copy_test.join(handle.instance)
        handle.instance.watch(self.findings)
        first = await handle.instance.call(RESET, handle.instance.reset)
        self._adopt_spaces(handle, handle.instance.spaces.finalize())
        self.columns.meter_rewards(handle.slots, handle.instance.env)
        self._begin(handle, first)
        self.columns.observations.require_valid(slots)
        self._has_ended_since_request[handle.span] = False
        handle.is_down = False

    async def _build(self, handle: EnvHandle, indices: range) -> None:
        """Construct an env, and give it the attributes that were set."""
        await handle.instance.build()
        handle.instance.spaces.check_declared()
        if self.spec.recipe.check_env:
            other = self._first_built
            if other and other.base is not None:
                refuse_one_object(self.spec.recipe.name, other, handle.instance)
            else:
                self._first_built = handle.instance
        for name, known in list(self.assigned.items()):
            if indices[0] in known:
                values = [known[index] for index in indices]
                query = Query("restore", name, indices.start, indices.stop, values, keywords={})
                await self._answer(handle, query)

    async def run_until_failure(self, handle: EnvHandle) -> NoReturn:
        """Do the env's jobs until it fails, and raise its error."""
        while True:
            if not (handle.jobs or handle.error):
                await handle.bell.until(lambda: handle.jobs or handle.error)
            if handle.error:
                try:
                    raise handle.error
                finally:
                    handle.error = None
            await handle.jobs.popleft()()

    async def close(self, handle: EnvHandle) -> None:
        """Close an env, or what there is of it."""
        self.columns.deferred_errors.pop(handle.slots.start, None)
        self.columns.abandon(np.array(handle.slots))
        self.busy.difference_update(handle.slots)
        await handle.instance.close()

    async def set_down(self, handle: EnvHandle) -> None:
        """Mark a closed env as down, so that queries don't wait for it until it is built again."""
        handle.is_down = True
        while handle.jobs:
            await handle.jobs.popleft()()

    @abstractmethod
    def step(self, slots: Array, action: Tree) -> None:
        """Have each env take its action, or reset if its episode has ended."""

    @abstractmethod
    def restart_episodes(self, slots: Array) -> None:
        """Have each env reset, wherever it is in its episode."""

    def collect(self) -> tuple[Array, list[EnvHandle]]:
        """Finish the steps that have ended.

        Return the slots that have a new row, and the handles of the envs that failed instead.
        """
        slots = np.array(self.stepped)
        errors = self._errors
        if self.busy:
            self.busy.difference_update(self.stepped)
        self.stepped = []
        self._errors = {}
        slots = self.columns.end_step(slots, errors)
        failed = {self._handle_of[slot]: error for slot, error in errors.items()}
        for handle, error in failed.items():
            handle.error = error
            handle.bell.ring()
            slots = slots[(slots < handle.slots.start) | (slots >= handle.slots.stop)]
        if self._heartbeat.head[RELEASE_WITHIN]:
            self._release_when_due(slots)
        return slots, list(failed)

    def _release_when_due(self, stepped: Array) -> None:
        """Have an env whose release is requested raise `Released` once an episode has ended.

        It does so in place of its next step. In a vector env, an episode of each sub-env must have
        ended. Episodes that confirm a stop don't count.
        """
        columns = self.columns
        heartbeat = self._heartbeat
        is_overlong = heartbeat.episode_length[stepped] >= heartbeat.head[RELEASE_WITHIN]
        ended = stepped[(columns.is_last[stepped] | is_overlong) & columns.is_scored[stepped]]
        for handle in {self._handle_of[slot] for slot in ended.tolist()}:
            if not heartbeat.release_requested[handle.span].any():
                continue
            self._has_ended_since_request[ended[np.isin(ended, handle.slots)]] = True
            if self._has_ended_since_request[handle.span].all():
                columns.deferred_errors.setdefault(handle.slots.start, Released())
                if not self.spec.recipe.is_vector:
                    columns.abandon(np.array(handle.slots))

    def take_events(self, slots: Array, events: dict[str, Array]) -> None:
        """Add a policy's events to the steps that are about to be taken."""
        for row in np.flatnonzero(~self.columns.is_last[slots]).tolist():
            journal = self._handle_of[slots[row]].instance.journal
            if journal:
                for name, value in events_of_row(events, row):
                    journal.add(name, value, {})

    def forget_actions(self) -> None:  # noqa: B027
        """Drop actions that have not been taken yet, because their sender has gone."""

    async def ask(self, query: Query) -> list[Any]:
        """Put a query to the envs that it names, and return each one's answer.

        An env answers between its steps, and once it is built. One that is down answers None, and
        gets a value that is set when it is next built.
        """
        outcomes: dict[EnvHandle, list[Any] | Exception] = {}
        asked: list[EnvHandle] = []
        bell = Bell()

        async def answer(handle: EnvHandle, part: Query) -> None:
            try:
                if handle.is_down:
                    outcomes[handle] = [None] * (part.stop - part.start)
                else:
                    outcomes[handle] = await self._answer(handle, part)
                if part.verb == "set":
                    self.assigned[part.name] |= dict(enumerate(part.arguments, part.start))
            except Exception as error:
                error.add_note(f"in {handle.name}")
                outcomes[handle] = error
            if len(outcomes) == len(asked):
                bell.ring()

        for handle in self.handles:
            part = query.narrow(self.spec.indices[handle.span])
            if part is None:
                continue
            asked.append(handle)
            if handle.is_down:
                await answer(handle, part)
            else:
                handle.add_job(partial(answer, handle, part))
        await bell.until(lambda: len(outcomes) == len(asked))
        answers = []
        for handle in asked:
            outcome = outcomes[handle]
            if isinstance(outcome, Exception):
                raise outcome
            answers += outcome
        return answers

    @abstractmethod
    def _begin(self, handle: EnvHandle, first: Any) -> None:
        """Take the result of the first reset of an env that has just been built."""

    @abstractmethod
    async def _answer(self, handle: EnvHandle, query: Query) -> list[Any]:
        """Put a query to one env object, and return an answer for each of its slots."""

    def _adopt_spaces(self, handle: EnvHandle, spaces: Spaces) -> None:
        """Take the first env's spaces as the group's, and refuse a later env that differs."""
        overlaps = self.spec.threads or handle.instance.is_coroutine
        observation, logs = split_logs(spaces.observation)
        spaces = replace(spaces, observation=observation)
        if not (is_numeric(spaces.observation) and is_numeric(spaces.action)):
            spaces = Spaces.restore(spaces.describe())  # An env's own class may have no `==`.
        if self.spaces is None:
            if not (leaves(spaces.observation) and leaves(spaces.action)):
                raise UsageError(f"{self.spec.recipe.name} has an empty space: {spaces}.")
            self.columns.allocate(spaces.observation, logs)
            self._actions = Actions(spaces.action)
            self.spaces = spaces
            self.overlaps = overlaps
        elif spaces != self.spaces:
            raise UsageError(
                f"{handle.name} has {spaces}, but another has {self.spaces}. "
                "Every copy of an env must have the same spaces."
            )
        elif overlaps != self.overlaps:
            raise UsageError(
                f"some copies of {self.spec.recipe.name} have async methods, and some don't. "
                "Make them alike, or set vectorize=threads."
            )
