"""One caller's episodes: its values are checked, and go through the wrappers to become rows."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from asyncrl.actors.output import guard_output
from asyncrl.data.protocols import events_of_row
from asyncrl.data.spaces import MASK, NUMERIC, leaves
from asyncrl.data.trees import Array, tree_get
from asyncrl.deploy.external_env import WrappedLoop
from asyncrl.deploy.messages import Order, Question, Report, Turn
from asyncrl.deploy.spec import SessionSpec
from asyncrl.envs.masks import count_options, flatten_mask, with_mask
from asyncrl.envs.validation import BadValue, Copier, as_reward
from asyncrl.errors import UsageError
from asyncrl.secret_values import variables_in
from asyncrl.stats.faults import Fault
from asyncrl.stats.journal import Journal


class Session:
    """`check` changes nothing. Then `report`, and `choose` for as long as there is a question.

    A question's observation is a batch of one.
    """

    def __init__(self, plan: SessionSpec, on_fault: Callable[[Fault], None]) -> None:
        watch = plan.watch
        has_secrets = variables_in([arguments for _, arguments in plan.wrappers])
        self._guard = guard_output if has_secrets else nullcontext
        self.journal = None if watch.declared is None else Journal(watch.declared)
        self.is_playing = False
        self._loop = None
        if (
            plan.wrappers
            or plan.mask_key
            or plan.wrapper_statistics
            or self.journal
            or watch.record
        ):
            with self._guard():
                self._loop = WrappedLoop(
                    plan, self.journal, lambda error: on_fault(Fault.of("the recorder", error))
                )
        self.spaces = self._loop.spaces if self._loop else plan.bare
        if plan.spaces and plan.spaces != self.spaces:
            raise UsageError(
                f"the policy has {plan.spaces}, but is to be given {self.spaces}. Use the spaces "
                "and wrappers that it was trained with."
            )
        self._bare, self._rows = Copier(plan.bare.observation), Copier(self.spaces.observation)
        parts = dict(leaves(plan.bare.observation))
        self._is_numeric = all(isinstance(leaf, NUMERIC) for leaf in parts.values())
        self._has_mask = (MASK,) in parts
        self._info_mask = plan.mask_key if self._loop and self._loop.reads_mask_from_info else None

    def check(
        self, observation: Any, reward: Any, info: Any, state: Any, end: tuple[bool, bool]
    ) -> Report:
        """`end` is whether the episode is terminated, and whether it is truncated."""
        if any(end) and not self.is_playing:
            raise UsageError("there is no episode to finish. Act first.")
        if not isinstance(info, Mapping | None):
            raise UsageError(f"info can't be {info!r:.80}. Give a dict, or leave it out.")
        info = dict(info or {})  # Wrappers write to it.
        if self._info_mask and not any(end):
            self._check_mask(info.get(self._info_mask))
        try:
            reward = 0.0 if reward is None else as_reward(reward)
            if not math.isfinite(reward):
                raise BadValue(f"returned the reward {reward}")
            if self._has_mask and MASK in info:
                observation = self._with_mask(observation, info[MASK])
            rows = self._bare(observation)
        except BadValue as error:
            raise UsageError(
                f"the policy was given {str(error).removeprefix('returned ')}"
            ) from None
        if self._loop:  # Wrappers take one value, and an env's own objects as they are.
            rows = tree_get(rows, 0) if self._is_numeric else observation
        return Report(rows, reward, *end, info, state)

    def report(self, report: Report) -> Turn:
        is_first, self.is_playing = not self.is_playing, not (report.terminated or report.truncated)
        if self._loop:
            return self._send(report)
        reward = 0.0 if is_first else report.reward
        return (
            Question(report.observation, reward, is_first, report.info) if self.is_playing else None
        )

    def choose(self, action: Any, events: Mapping[str, Array], row: int = 0) -> Turn:
        """Answer a question. `events` are those of a decision, of which `row` is ours."""
        if self.journal:
            for name, value in events_of_row(events, row):
                self.journal.add(name, value, {})
        return self._send(action) if self._loop else Order(action)

    def check_preview(self) -> None:
        if self._loop:
            self._loop.check_preview()

    def preview(self, action: Any) -> Any:
        with self._guard():
            return self._loop.preview(action) if self._loop else action

    def close(self) -> None:
        if self._loop:
            with self._guard():
                self._loop.close()

    def _check_mask(self, mask: Any) -> None:
        options = count_options(self.spaces.action)
        with suppress(ValueError, TypeError, LookupError):
            if mask is not None and flatten_mask(mask, self.spaces.action).size == options:
                return
        raise UsageError(
            f"this policy was trained with its env's action mask. Give that, with {options} "
            f"entries, as info={{'{self._info_mask}': mask}}."
        )

    def _send(self, news: Any) -> Turn:
        assert self._loop is not None
        with self._guard():
            turn = self._loop.send(news)
        if not isinstance(turn, Question):
            return turn
        try:
            return turn._replace(observation=self._rows(turn.observation))
        except BadValue as error:
            raise UsageError(f"the wrappers {error}") from None

    def _with_mask(self, observation: Any, mask: Any) -> Any:
        """PettingZoo envs may give it in `info`, from where training moved it."""
        if isinstance(observation, Mapping) and MASK in observation:
            return observation
        return with_mask(observation, np.hstack(mask) if isinstance(mask, tuple) else mask)
