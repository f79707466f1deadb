"""Hindsight experience replay (Andrychowicz et al., 2017), with goals from an episode's future.

Samples are relabelled as they are drawn. Their new rewards come from an env's own `compute_reward`,
which is called in that env's worker, so replay needs no copy of the simulator.
"""

import logging
import math
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data import goals
from asyncrl.data.goals import ACHIEVED, DESIRED, GoalAnswer, GoalQuery
from asyncrl.data.rows import INFO, Unrolls
from asyncrl.data.samples import Transitions, join_samples, split_samples, sum_steps
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array, Tree, tree_get, tree_put
from asyncrl.errors import UsageError
from asyncrl.replay.archive import ChunkStore
from asyncrl.replay.buffer import Buffer
from asyncrl.replay.buffer_source import BufferSource, SampleShape
from asyncrl.replay.demonstrations import DemonstrationSource
from asyncrl.replay.frames import Frames
from asyncrl.replay.futures import Futures
from asyncrl.replay.source import Feedback, LearnerBatch, SourceContext, SourceOptions
from asyncrl.replay.storage import BEGIN_EMPTY
from asyncrl.safe_text import safe_text

log = logging.getLogger("asyncrl")

RELABELLED = 0.8
"""The share of samples that get another goal: the paper's four for each real one."""
_ATTEMPTS = 3


@dataclass(frozen=True)
class Relabelling:
    """All that is needed to give M samples new goals, copied while their rows were held.

    Arrays are [n_step, M], and are of the row that each step leads to.
    """

    chosen: Array  # [M]: which of the samples they are.
    goal: Tree  # [M, ...]
    taken: Array
    reward: Array
    is_terminal: Array
    observation: Tree
    query: GoalQuery  # Of the steps that were `taken`.


class Relabeller:
    """Gives a buffer's transitions goals that their episodes went on to achieve.

    Unless the env has `compute_terminated`, whether a goal ends an episode is learned from the real
    ones. It does where `compute_reward` is as high as at a success that ended one, and higher than
    at any step that didn't.
    """

    def __init__(self, buffer: Buffer) -> None:
        self.futures = Futures(buffer.storage)
        self._buffer = buffer
        self._frames = Frames(buffer.spec.observation_space, 1)
        self._rng = np.random.default_rng([buffer.spec.seed, buffer.storage.ids.stop])
        self.least_at_success = math.inf
        self.most_going_on = -math.inf

    def draw(self, keys: Array) -> Relabelling:
        """Choose among the samples with `keys`, but for those of -1, and draw their goals."""
        storage = self._buffer.storage
        columns = storage.columns
        future = self.futures.draw(keys, self._rng)
        [chosen] = (
            (keys > 0) & (future > 0) & (self._rng.random(len(keys)) < RELABELLED)
        ).nonzero()
        goal = storage.take(columns["observation"][ACHIEVED], future[chosen])
        path = storage.walk(keys[chosen], self._buffer.spec.n_step)
        before, after = path[:-1], path[1:]
        taken = np.logical_and.accumulate(~storage.take(columns["is_first"], after))
        is_terminal = storage.take(columns["is_terminal"], after)
        query = GoalQuery(
            achieved=storage.take(columns["observation"][ACHIEVED], after[taken]),
            old_goal=storage.take(columns["observation"][DESIRED], before[taken]),
            new_goal=tree_get(goal, taken.nonzero()[1]),
            infos=storage.take(columns["extras"][INFO], after[taken]).tolist(),
            is_terminal=is_terminal[taken],
        )
        return Relabelling(
            chosen=chosen,
            goal=goal,
            taken=taken,
            reward=storage.take(columns["reward"], after),
            is_terminal=is_terminal,
            observation=self._frames.observe(storage, after),
            query=query,
        )

    def apply(self, samples: Transitions, drawn: Relabelling, answer: GoalAnswer) -> None:
        """Change `samples` in place, given the env's answer to what was drawn for them."""
        assert answer.reward is not None
        old_reward, new_reward = answer.reward
        reward = drawn.reward.copy()
        # What the env pays besides, as for a collision, doesn't depend on the goal, and stays.
        reward[drawn.taken] = (reward[drawn.taken] - old_reward) + new_reward
        ended_by_old, ended_by_new = self._endings(drawn.query, answer)
        is_terminal = drawn.is_terminal.copy()
        is_terminal[drawn.taken] = ended_by_new | (drawn.query.is_terminal & ~ended_by_old)
        chosen = drawn.chosen
        samples.reward[chosen], samples.discount[chosen], steps = sum_steps(
            reward, is_terminal, drawn.taken, self._buffer.spec.gamma
        )
        last = tree_get(drawn.observation, (steps - 1, np.arange(len(chosen))))
        tree_put(samples.next_observation, chosen, last | {DESIRED: drawn.goal})
        tree_put(samples.observation[DESIRED], chosen, drawn.goal)

    def _endings(self, query: GoalQuery, answer: GoalAnswer) -> tuple[Array, Array]:
        """Say of each step whether its old goal ended the episode, and whether the new would."""
        if answer.terminated is not None:
            return answer.terminated[0], answer.terminated[1]
        assert answer.reward is not None and answer.ended_in_success is not None
        old, new = answer.reward
        succeeded = answer.ended_in_success
        self.least_at_success = float(old[succeeded].min(initial=self.least_at_success))
        self.most_going_on = float(old[~query.is_terminal].max(initial=self.most_going_on))
        return succeeded & (old > self.most_going_on), (new >= self.least_at_success) & (
            new > self.most_going_on
        )


class HindsightSource(BufferSource):
    """A `BufferSource` whose batches wait for an env to relabel them, before they are sent.

    The env is one that waits for a grant, and gets none meanwhile. So it is in no step that could
    be slow, or hang.
    """

    def __init__(self, options: SourceOptions, shape: SampleShape, **settings: Any) -> None:
        super().__init__(options, shape, **settings)
        self.traits = replace(self.traits, keeps_infos=True)
        obstacles = {
            "sequences, which model.memory needs": shape.length,
            "stacks of frames": options.frames > 1,
            "rewards that learn.clip_rewards has clipped": self._clip_rewards,
        }
        for obstacle, is_there in obstacles.items():
            if is_there:
                raise UsageError(f"replay.hindsight can't relabel {obstacle}. Leave either out.")
        self._unlabelled: deque[tuple[list[LearnerBatch], Transitions, Relabelling]] = deque()
        self._ready: list[LearnerBatch] = []
        self._bell = Bell()
        self._is_envs_turn = False  # Or slow relabelling, which is always due, would starve them.
        self._has_been_answered = False
        self._has_warned = False

    async def open(
        self, spaces: Spaces, env_steps: int, saved: dict[str, Any] | None, store: ChunkStore | None
    ) -> list[str]:
        if not goals.has_goals(spaces.observation):
            raise UsageError(
                f"replay.hindsight needs observations that are a Dict with {ACHIEVED} and "
                f"{DESIRED}, and these are {spaces.observation}. Add those, or leave it out."
            )
        problems = await super().open(spaces, env_steps, saved, store)
        columns = self._buffer.storage.columns
        if columns and INFO not in columns["extras"]:
            raise UsageError(
                "the saved replay has no infos, which replay.hindsight needs. Leave that out, or "
                f"{BEGIN_EMPTY}."
            )
        relabeller = self._relabeller = Relabeller(self._buffer)
        relabeller.futures.update()
        if saved and "hindsight" in saved:
            relabeller.least_at_success, relabeller.most_going_on = saved["hindsight"]
        return problems

    async def run(self, context: SourceContext) -> None:
        async with open_tasks() as tasks:
            tasks.start_soon(super().run, context)
            while True:
                await self._bell.until(lambda: self._unlabelled)
                await self._relabel_oldest(context)
                self._is_envs_turn = True
                context.notify()

    def add(self, experience: Unrolls, sender: Hashable) -> None:
        if isinstance(experience.raw_reward, np.ndarray):
            raise UsageError(
                "replay.hindsight can't relabel rewards that a wrapper has normalised or clipped. "
                "Leave that wrapper out: the learner normalises rewards by itself."
            )
        super().add(experience, sender)
        self._relabeller.futures.update()

    def ask(self, streams: Iterable[int]) -> None:
        super().ask(streams)
        self._bell.ring()

    def grant(self) -> tuple[list[int], int]:
        if self._unlabelled and not self._is_envs_turn:
            return [], 0
        self._is_envs_turn = False
        return super().grant()

    def feedback(self, feedback: Feedback) -> None:
        super().feedback(feedback)
        if feedback.is_new_learner:  # The rate limiter has taken these back.
            self._unlabelled.clear()
            self._ready = []
            self._bell.ring()

    def next_batches(self) -> list[LearnerBatch]:
        """Draw the batches that are due, and return those that have been relabelled."""
        if drawn := super().next_batches():
            samples = join_samples([item.batch for item in drawn])
            assert isinstance(samples, Transitions)
            del samples.extras[INFO]
            self._unlabelled.append((drawn, samples, self._relabeller.draw(samples.keys)))
            self._bell.ring()
        ready, self._ready = self._ready, []
        return ready

    async def save(self) -> dict[str, Any] | None:
        state = await super().save()
        relabeller = self._relabeller
        learned = [relabeller.least_at_success, relabeller.most_going_on]
        return state and state | {"hindsight": learned}

    async def _relabel_oldest(self, context: SourceContext) -> None:
        """Make the batches that have waited longest ready. If no env answers, their goals stay."""
        entry = items, samples, relabelling = self._unlabelled[0]
        answer = await self._ask(context, relabelling.query) if len(relabelling.chosen) else None
        if not self._unlabelled or self._unlabelled[0] is not entry:
            return
        self._unlabelled.popleft()
        if answer:
            self._relabeller.apply(samples, relabelling, answer)
        batches = split_samples(samples, len(samples.keys) // len(items), samples.env_steps)
        self._ready += [replace(item, batch=x) for item, x in zip(items, batches, strict=True)]

    async def _ask(self, context: SourceContext, query: GoalQuery) -> GoalAnswer | None:
        error = None
        for _ in range(_ATTEMPTS):
            await self._bell.until(
                lambda: self.waiting.newest() is not None or not self._unlabelled
            )
            stream = self.waiting.newest()
            if stream is None:  # A new learner has no use for these batches.
                return None
            answer = await context.judge_goals(stream, query)
            if answer and not answer.error:
                self._has_been_answered = True
                return answer
            error = answer.error if answer else None
        if error and not self._has_been_answered:
            raise UsageError(f"replay.hindsight can't work out rewards: {error}")
        if error and not self._has_warned:
            self._has_warned = True
            log.warning("some batches keep their real goals, since %s", safe_text(error))
        return None


class HindsightAndDemonstrations(HindsightSource, DemonstrationSource):
    """Relabels the envs' own share of each batch. Demonstrations keep the goals that they had."""
