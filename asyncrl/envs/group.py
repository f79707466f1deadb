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
from asyncrl.envs.edge import Actions
from asyncrl.envs.instance import EnvInstance
from asyncrl.envs.logs import split_logs
from asyncrl.envs.plan import GroupPlan
from asyncrl.envs.vitals import RESET, WANTED_WITHIN, Vitals
from asyncrl.envs.watch import Findings
from asyncrl.errors import UsageError
from asyncrl.stats.loads import Loads


class Lent(Exception):
    """No fault: the env is to be closed, for an evaluation to take its place."""


@dataclass(eq=False)
class Unit:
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

    def __init__(self, plan: GroupPlan, vitals: Vitals, units: list[Unit]) -> None:
        self.plan = plan
        self.units = units
        self.bell = Bell()
        """Rung when a move that took its own time has ended."""
        self.columns = RowColumns(plan, vitals)
        self.findings = Findings()
        self.loads = Loads()
        self.spaces: Spaces | None = None
        self.overlaps = False
        """Whether the envs move at the same time, each at its own pace."""
        self.assigned: dict[str, dict[int, Any]] = defaultdict(dict)
        """The attributes that were set, by name and by the env's index."""
        self.moved: list[int] = []
        self.busy: set[int] = set()
        self._errors: dict[int, Exception] = {}
        self._unit_of = [unit for unit in units for _ in unit.slots]
        self._vitals = vitals
        self._has_ended = np.zeros(len(plan.indices), bool)  # An episode, while it was wanted.
        self._first_built: EnvInstance | None = None
        self._copy_test = None
        if plan.recipe.check_env and len(units) > 1 and not vitals.builds.any():
            self._copy_test = CopyTest(plan.recipe)

    async def start(self, unit: Unit) -> None:
        """Build and reset an env, with a seed that it has not had. Follow with `close`."""
        plan, slots = self.plan, np.array(unit.slots)
        indices = plan.indices[unit.slots.start : unit.slots.stop]
        restarts = int(self._vitals.builds[slots[0]])
        self._vitals.builds[slots] += 1
        seed = derive_seed(plan.seed, "env", indices[0] - plan.first_seeded, restarts)
        context = EnvContext(indices[0], plan.worker, restarts, seed, plan.evaluation)
        unit.instance, unit.error = EnvInstance(plan, context, self._vitals), None
        copy_test = self._copy_test if slots[0] < 2 and not restarts else None
        try:
            await self._build(unit, indices)
        except BaseException:
            if copy_test:
                copy_test.give_up()
            raise
        if copy_test:
            await copy_test.join(unit.instance)
        unit.instance.watch(self.findings)
        first = await unit.instance.call(RESET, unit.instance.reset)
        self._adopt(unit, unit.instance.spaces.settle())
        self.columns.meter_rewards(unit.slots, unit.instance.env)
        self._begin(unit, first)
        for error in self.columns.observations.check(slots).values():
            raise error
        self._has_ended[unit.span] = unit.is_down = False

    async def _build(self, unit: Unit, indices: range) -> None:
        """Construct an env, and give it the attributes that were set."""
        await unit.instance.build()
        unit.instance.spaces.check_declared()
        if self.plan.recipe.check_env:
            other = self._first_built
            if other and other.base is not None:
                refuse_one_object(self.plan.recipe.name, other, unit.instance)
            else:
                self._first_built = unit.instance
        for name, known in list(self.assigned.items()):
            if indices[0] in known:
                values = [known[index] for index in indices]
                await self._answer(
                    unit, Query("restore", name, indices.start, indices.stop, values, {})
                )

    async def keep(self, unit: Unit) -> NoReturn:
        """Do the env's jobs until it fails, and raise its error."""
        while True:
            if not (unit.jobs or unit.error):
                await unit.bell.until(lambda: unit.jobs or unit.error)
            if unit.error:
                try:
                    raise unit.error
                finally:
                    unit.error = None
            await unit.jobs.popleft()()

    async def close(self, unit: Unit) -> None:
        """Close an env, or what there is of it."""
        self.columns.crashes.pop(unit.slots.start, None)
        self.columns.abandon(np.array(unit.slots))
        self.busy.difference_update(unit.slots)
        await unit.instance.close()

    async def set_down(self, unit: Unit) -> None:
        """Have questions for a closed env answered without it, until it has been built again."""
        unit.is_down = True
        while unit.jobs:
            await unit.jobs.popleft()()

    @abstractmethod
    def move(self, slots: Array, action: Tree) -> None:
        """Have each env take its action, or reset if its episode has ended."""

    @abstractmethod
    def restart_episodes(self, slots: Array) -> None:
        """Have each env reset, wherever it is in its episode."""

    def collect(self) -> tuple[Array, list[Unit]]:
        """Return the slots that have a new row, and the units that have failed instead."""
        slots, errors = np.array(self.moved), self._errors
        self.busy.difference_update(self.moved if self.busy else ())
        self.moved, self._errors = [], {}
        slots = self.columns.settle(slots, errors)
        failed = {self._unit_of[slot]: error for slot, error in errors.items()}
        for unit, error in failed.items():
            unit.error = error
            unit.bell.ring()
            slots = slots[(slots < unit.slots.start) | (slots >= unit.slots.stop)]
        if self._vitals.head[WANTED_WITHIN]:
            self._lend_when_due(slots)
        return slots, list(failed)

    def _lend_when_due(self, moved: Array) -> None:
        """Have a wanted env raise `Lent` in place of its next move, once it has ended an episode.

        Each sub-env of a vector env must have. Episodes that confirm a stop don't count.
        """
        columns, vitals = self.columns, self._vitals
        is_overlong = vitals.episode_length[moved] >= vitals.head[WANTED_WITHIN]
        ended = moved[(columns.is_last[moved] | is_overlong) & columns.is_scored[moved]]
        for unit in {self._unit_of[slot] for slot in ended.tolist()}:
            if vitals.is_wanted[unit.span].any():
                self._has_ended[ended[np.isin(ended, unit.slots)]] = True
                if self._has_ended[unit.span].all():
                    columns.crashes.setdefault(unit.slots.start, Lent())
                    if not self.plan.recipe.is_vector:
                        columns.abandon(np.array(unit.slots))

    def take_events(self, slots: Array, events: dict[str, Array]) -> None:
        """Add a policy's events to the steps that are about to be taken."""
        for row in np.flatnonzero(~self.columns.is_last[slots]).tolist():
            if journal := self._unit_of[slots[row]].instance.journal:
                for name, value in events_of_row(events, row):
                    journal.add(name, value, {})

    def forget_actions(self) -> None:  # noqa: B027
        """Drop actions that have not been taken yet, because their sender has gone."""

    async def ask(self, query: Query) -> list[Any]:
        """Return each env's answer, given between its moves and once it is up.

        One that is down answers None. It gets a value that is set when it is next built.
        """
        outcomes: dict[Unit, list[Any] | Exception] = {}
        asked: list[Unit] = []
        bell, first = Bell(), self.plan.indices.start

        async def answer(unit: Unit, part: Query) -> None:
            try:
                nothing = [None] * (part.stop - part.start)
                outcomes[unit] = nothing if unit.is_down else await self._answer(unit, part)
                if part.verb == "set":
                    self.assigned[part.name] |= dict(enumerate(part.arguments, part.start))
            except Exception as error:
                error.add_note(f"in {unit.name}")
                outcomes[unit] = error
            if len(outcomes) == len(asked):
                bell.ring()

        for unit in self.units:
            if part := query.narrow(range(first + unit.slots.start, first + unit.slots.stop)):
                asked.append(unit)
                if unit.is_down:
                    await answer(unit, part)
                else:
                    unit.post(partial(answer, unit, part))
        await bell.until(lambda: len(outcomes) == len(asked))
        answers = []
        for outcome in map(outcomes.__getitem__, asked):
            if isinstance(outcome, Exception):
                raise outcome
            answers += outcome
        return answers

    @abstractmethod
    def _begin(self, unit: Unit, first: Any) -> None:
        """Take the result of the first reset of an env that has just been built."""

    @abstractmethod
    async def _answer(self, unit: Unit, query: Query) -> list[Any]:
        """Return an answer for each of the unit's slots."""

    def _adopt(self, unit: Unit, spaces: Spaces) -> None:
        overlaps = self.plan.threads or unit.instance.is_coroutine
        observation, logs = split_logs(spaces.observation)
        spaces = replace(spaces, observation=observation)
        if not (is_numeric(spaces.observation) and is_numeric(spaces.action)):
            spaces = Spaces.restore(spaces.describe())  # An env's own class may have no `==`.
        if self.spaces is None:
            if not (leaves(spaces.observation) and leaves(spaces.action)):
                raise UsageError(f"{self.plan.recipe.name} has an empty space: {spaces}.")
            self.columns.allocate(spaces.observation, logs)
            self._actions = Actions(spaces.action)
            self.spaces, self.overlaps = spaces, overlaps
        elif spaces != self.spaces:
            raise UsageError(
                f"{unit.name} has {spaces}, but another has {self.spaces}. "
                "Every copy of an env must have the same spaces."
            )
        elif overlaps != self.overlaps:
            raise UsageError(
                f"some copies of {self.plan.recipe.name} have async methods, and some don't. "
                "Make them alike, or set vectorize=threads."
            )
