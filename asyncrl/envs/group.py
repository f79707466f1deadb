"""A worker's envs: their lives, and what all ways of stepping them have in common."""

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
    """No fault: the env is to be closed, for an evaluation to take its place."""


@dataclass(eq=False)
class EnvHandle:
    """One env object, through all its incarnations. It has one slot, unless it is a vector env."""

    name: str
    slots: range
    instance: EnvInstance = field(init=False)
    error: Exception | None = None
    jobs: deque[Callable[[], Awaitable[None]]] = field(default_factory=deque)
    """What its task is to do next. A question waits here while the env is being rebuilt."""
    bell: Bell = field(default_factory=Bell)
    is_down: bool = False
    """Whether it may be a long time coming back, and so is not waited for."""

    @property
    def span(self) -> slice:
        return slice(self.slots.start, self.slots.stop)

    def post(self, job: Callable[[], Awaitable[None]]) -> None:
        self.jobs.append(job)
        self.bell.ring()


class EnvGroup(ABC):
    """Each unit's task calls `start`, `keep` and `close`; another calls `move` and `collect`."""

    def __init__(self, spec: EnvGroupSpec, heartbeat: Heartbeat, handles: list[EnvHandle]) -> None:
        self.spec = spec
        self.handles = handles
        self.bell = Bell()
        """Rung when a move that took its own time has ended."""
        self.columns = RowColumns(spec, heartbeat)
        self.findings = Findings()
        self.utilisation = Utilisation()
        self.spaces: Spaces | None = None
        self.overlaps = False
        """Whether the envs move at the same time, each at its own pace."""
        self.assigned: dict[str, dict[int, Any]] = defaultdict(dict)
        """The attributes that were set, by name and by the env's index."""
        self.stepped: list[int] = []
        self.busy: set[int] = set()
        self._errors: dict[int, Exception] = {}
        self._handle_of = [handle for handle in handles for _ in handle.slots]
        self._heartbeat = heartbeat
        self._has_ended = np.zeros(len(spec.indices), bool)  # An episode, while it was wanted.
        self._first_built: EnvInstance | None = None
        self._copy_test = None
        if spec.recipe.check_env and len(handles) > 1 and not heartbeat.builds.any():
            self._copy_test = CopyTest(spec.recipe)

    async def start(self, handle: EnvHandle) -> None:
        """Build and reset an env, with a seed that it has not had. Follow with `close`."""
        spec, slots = self.spec, np.array(handle.slots)
        indices = spec.indices[handle.slots.start : handle.slots.stop]
        restarts = int(self._heartbeat.builds[slots[0]])
        self._heartbeat.builds[slots] += 1
        seed = derive_seed(spec.seed, "env", indices[0] - spec.first_seeded, restarts)
        context = EnvContext(indices[0], spec.worker, restarts, seed, spec.evaluation)
        handle.instance, handle.error = EnvInstance(spec, context, self._heartbeat), None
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
        self._adopt(handle, handle.instance.spaces.finalize())
        self.columns.meter_rewards(handle.slots, handle.instance.env)
        self._begin(handle, first)
        for error in self.columns.observations.check(slots).values():
            raise error
        self._has_ended[handle.span] = handle.is_down = False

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
                await self._answer(
                    handle, Query("restore", name, indices.start, indices.stop, values, {})
                )

    async def keep(self, handle: EnvHandle) -> NoReturn:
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
        self.columns.crashes.pop(handle.slots.start, None)
        self.columns.abandon(np.array(handle.slots))
        self.busy.difference_update(handle.slots)
        await handle.instance.close()

    async def set_down(self, handle: EnvHandle) -> None:
        """Have questions for a closed env answered without it, until it has been built again."""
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
        """Return the slots that have a new row, and the units that have failed instead."""
        slots, errors = np.array(self.stepped), self._errors
        self.busy.difference_update(self.stepped if self.busy else ())
        self.stepped, self._errors = [], {}
        slots = self.columns.settle(slots, errors)
        failed = {self._handle_of[slot]: error for slot, error in errors.items()}
        for handle, error in failed.items():
            handle.error = error
            handle.bell.ring()
            slots = slots[(slots < handle.slots.start) | (slots >= handle.slots.stop)]
        if self._heartbeat.head[RELEASE_WITHIN]:
            self._lend_when_due(slots)
        return slots, list(failed)

    def _lend_when_due(self, moved: Array) -> None:
        """Have a wanted env raise `Released` in place of its next step, once an episode ends.

        Each sub-env of a vector env must have. Episodes that confirm a stop don't count.
        """
        columns, heartbeat = self.columns, self._heartbeat
        is_overlong = heartbeat.episode_length[moved] >= heartbeat.head[RELEASE_WITHIN]
        ended = moved[(columns.is_last[moved] | is_overlong) & columns.is_scored[moved]]
        for handle in {self._handle_of[slot] for slot in ended.tolist()}:
            if heartbeat.release_requested[handle.span].any():
                self._has_ended[ended[np.isin(ended, handle.slots)]] = True
                if self._has_ended[handle.span].all():
                    columns.crashes.setdefault(handle.slots.start, Released())
                    if not self.spec.recipe.is_vector:
                        columns.abandon(np.array(handle.slots))

    def take_events(self, slots: Array, events: dict[str, Array]) -> None:
        """Add a policy's events to the steps that are about to be taken."""
        for row in np.flatnonzero(~self.columns.is_last[slots]).tolist():
            if journal := self._handle_of[slots[row]].instance.journal:
                for name, value in events_of_row(events, row):
                    journal.add(name, value, {})

    def forget_actions(self) -> None:  # noqa: B027
        """Drop actions that have not been taken yet, because their sender has gone."""

    async def ask(self, query: Query) -> list[Any]:
        """Return each env's answer, given between its moves and once it is up.

        One that is down answers None. It gets a value that is set when it is next built.
        """
        outcomes: dict[EnvHandle, list[Any] | Exception] = {}
        asked: list[EnvHandle] = []
        bell, first = Bell(), self.spec.indices.start

        async def answer(handle: EnvHandle, part: Query) -> None:
            try:
                nothing = [None] * (part.stop - part.start)
                outcomes[handle] = nothing if handle.is_down else await self._answer(handle, part)
                if part.verb == "set":
                    self.assigned[part.name] |= dict(enumerate(part.arguments, part.start))
            except Exception as error:
                error.add_note(f"in {handle.name}")
                outcomes[handle] = error
            if len(outcomes) == len(asked):
                bell.ring()

        for handle in self.handles:
            if part := query.narrow(range(first + handle.slots.start, first + handle.slots.stop)):
                asked.append(handle)
                if handle.is_down:
                    await answer(handle, part)
                else:
                    handle.post(partial(answer, handle, part))
        await bell.until(lambda: len(outcomes) == len(asked))
        answers = []
        for outcome in map(outcomes.__getitem__, asked):
            if isinstance(outcome, Exception):
                raise outcome
            answers += outcome
        return answers

    @abstractmethod
    def _begin(self, handle: EnvHandle, first: Any) -> None:
        """Take the result of the first reset of an env that has just been built."""

    @abstractmethod
    async def _answer(self, handle: EnvHandle, query: Query) -> list[Any]:
        """Return an answer for each of the unit's slots."""

    def _adopt(self, handle: EnvHandle, spaces: Spaces) -> None:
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
            self.spaces, self.overlaps = spaces, overlaps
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
