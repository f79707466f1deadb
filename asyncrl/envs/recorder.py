"""Record an env's episodes as it plays them, from outside all its wrappers."""

import inspect
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np

from asyncrl.data.episodes import RANDOM, Recording
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array, Tree, tree_leaves, tree_map
from asyncrl.envs.attributes import Query, ask_env
from asyncrl.envs.infos import plain_info
from asyncrl.envs.logs import split_logs
from asyncrl.envs.proxy_wrappers import ProxyWrapper, then
from asyncrl.envs.validation import BadValue, Copier, as_reward, reset_values, step_values
from asyncrl.errors import UsageError
from asyncrl.stats.journal import Journal

MAX_STEPS = 1 << 16
MAX_BYTES = 1 << 28
"""An episode that outgrows either is written in chunks."""


@dataclass(frozen=True)
class RecordSpec:
    """Says what is recorded of each episode, and where.

    `writer` makes the object that takes the episodes. `states` names an attribute or method of the
    env, whose value is kept with each row.
    """

    writer: Callable[[], Any]
    states: str | None = None
    frames: bool = False


@dataclass(frozen=True)
class _Row:
    """A copy of what the env showed after one reset or step."""

    observation: Tree
    info: Any
    state: Any
    frame: Array | None


class Recorder(ProxyWrapper):
    """A wrapper that collects an env's episodes, and hands them to a writer.

    An episode is written when it ends, or the env is reset or closed, if it has a step. A writer's
    errors go to `on_error`, if there is one. A `journal` gives the episodes' ids.
    """

    def __init__(
        self,
        env: Any,
        spec: RecordSpec,
        index: int,
        journal: Journal | None,
        on_error: Callable[[Exception], None] | None,
    ) -> None:
        super().__init__(env)
        self._spec = spec
        self._index = index
        self._journal = journal
        self._on_error = on_error
        self._writer = spec.writer()
        if inspect.iscoroutinefunction(self._writer.write):
            raise UsageError("record.writer's write is async, and can't be awaited. Make it plain.")
        self._ids = count(secrets.randbits(62))
        self._rows: list[_Row] = []
        self._steps: list[tuple[Tree, float]] = []
        self._id = 0
        self._start = 0  # How many of the episode's steps are in earlier chunks.
        self._is_failing = False

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        self._end_episode()
        return then(self.env.reset(*arguments, **keywords), self._after_reset)

    def step(self, action: Any) -> Any:
        if not self._rows:
            return self.env.step(action)
        try:
            taken = self._copy_action(action)
        except BadValue:
            raise UsageError(f"{action!r:.80} is not an action of {self._spaces.action}.") from None
        self._is_failing = True  # Until it is seen to return.
        return then(self.env.step(action), partial(self._after_step, taken))

    def close(self) -> Any:
        try:
            self._end_episode()
            if hasattr(self._writer, "close"):
                self._writer.close()
        finally:
            closing = super().close()
        return closing

    @cached_property
    def _spaces(self) -> Spaces:
        """The spaces as the first reset left them, which may have added a mask."""
        observation, _ = split_logs(self.env.observation_space)
        return Spaces(observation, self.env.action_space)

    def _after_reset(self, result: Any) -> None:
        if "_spaces" not in vars(self):
            self._copy_observation = Copier(self._spaces.observation)
            self._copy_action = Copier(self._spaces.action)
        self._id = self._journal.episode_id if self._journal else next(self._ids)
        row = self._copy_row(*reset_values(result))
        self._rows = [row]
        self._start = 0
        size = sum(x.nbytes for _, x in tree_leaves((row.observation, row.frame)) if x is not None)
        self._most_steps = max(min(MAX_BYTES // max(size, 1), MAX_STEPS), 1)

    def _after_step(self, action: Tree, result: Any) -> None:
        observation, reward, terminated, truncated, info = step_values(result)
        reward = as_reward(reward)
        if not math.isfinite(reward):
            raise BadValue(f"returned the reward {reward}")
        self._rows.append(self._copy_row(observation, info))
        self._steps.append((action, reward))
        self._is_failing = False
        if terminated or truncated:
            self._end_episode(terminated=bool(terminated), truncated=not terminated)
        elif len(self._steps) == self._most_steps:
            self._write_chunk()

    def _copy_row(self, observation: Any, info: Any) -> _Row:
        observation = self._copy_observation(observation)
        state = None
        if self._spec.states:
            state = ask_env(
                self.env,
                Query("get", self._spec.states, start=0, stop=1, arguments=[], keywords={}),
            )
            state = plain_info(state() if callable(state) else state, whole_objects=True)
        frame = as_frame(self.env.render()) if self._spec.frames else None
        return _Row(observation, plain_info(info), state, frame)

    def _end_episode(self, **flags: bool) -> None:
        """Write the rest of the episode. It is interrupted if its last step never returned."""
        interrupted = self._is_failing
        self._is_failing = False
        try:
            self._write_chunk(interrupted=interrupted, **flags)
        finally:
            self._rows = []

    def _write_chunk(self, **flags: Any) -> None:
        """Write the steps collected so far. Their last row also begins the next chunk."""
        rows = self._rows
        steps = self._steps
        start = self._start
        if not steps:
            return
        self._rows = rows[-1:]
        self._steps = []
        self._start = start + len(steps)
        actions, rewards = zip(*steps, strict=True)
        recording = Recording(
            id=self._id,
            env=self._index,
            start=start,
            observations=tree_map(_join, *(row.observation for row in rows)),
            infos=[row.info for row in rows],
            actions=tree_map(_join, *actions),
            rewards=np.array(rewards),
            extras={},
            versions=np.full(len(steps), RANDOM),
            state=(),
            spaces=self._spaces,
            domain_states=[row.state for row in rows] if self._spec.states else None,
            frames=_join(*(row.frame for row in rows)) if self._spec.frames else None,
            **flags,
        )
        try:
            self._writer.write(recording)
        except Exception as error:
            if self._on_error is None:
                raise
            self._on_error(error)


def as_frame(picture: Any) -> Array:
    """Return a copy of what `render` gave, [1, height, width, 3]."""
    if not (isinstance(picture, np.ndarray) and picture.ndim == 3 and picture.shape[2] == 3):
        raise UsageError(
            f"render gave {picture!r:.40}, not an RGB array of [height, width, 3]. Build the env "
            "with render_mode='rgb_array', as in --set env_config.render_mode=rgb_array."
        )
    return picture[None].astype(np.uint8)


def _join(*parts: Any) -> Array:
    return np.concatenate(parts)
