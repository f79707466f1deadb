"""One caller's episodes: its values are checked, and go through the wrappers to become rows."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from asyncrl.actors.output import guard_output
from asyncrl.data.protocols import events_of_row
from asyncrl.data.spaces import MASK, NUMERIC, leaves
from asyncrl.data.trees import Array, Tree, tree_get, tree_leaves
from asyncrl.deploy.external_env import WrappedLoop
from asyncrl.deploy.messages import Action, Observation, Pending, StepResult
from asyncrl.deploy.spec import SessionSpec
from asyncrl.envs.masks import count_options, flatten_mask, with_mask
from asyncrl.envs.validation import BadValue, Copier, as_reward
from asyncrl.errors import UsageError
from asyncrl.secret_values import variables_in
from asyncrl.stats.faults import Fault
from asyncrl.stats.journal import Journal

# A larger reward is a placeholder or a blow-up, and would swamp the statistics of all the others.
_LARGEST_LEARNED_REWARD = 1e12
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Session:
    """Stands between one caller and the policy, for one episode after another.

    For each of the caller's steps, `check` its values, which changes nothing, and give the result
    to `observe`. Then, for as long as an `Observation` is pending that is not the last, give the
    policy's action for it to `apply_action`. The value of such an observation is a batch of one.
    """

    def __init__(self, spec: SessionSpec, on_fault: Callable[[Fault], None]) -> None:
        has_secrets = variables_in([arguments for _, arguments in spec.wrappers])
        self._guard_output = guard_output if has_secrets else nullcontext
        self.journal = None if spec.watch.declared is None else Journal(spec.watch.declared)
        self.is_in_episode = False
        self._loop = None  # With nothing in between, values go straight to the policy.
        has_wrappers = spec.wrappers or spec.mask_key or spec.wrapper_statistics
        if has_wrappers or self.journal or spec.watch.record:
            with self._guard_output():
                self._loop = WrappedLoop(
                    spec, self.journal, lambda error: on_fault(Fault.of("the recorder", error))
                )
        self.spaces = self._loop.spaces if self._loop else spec.bare
        """The spaces on the policy's side of the wrappers."""
        if spec.spaces and spec.spaces != self.spaces:
            raise UsageError(
                f"the policy has {spec.spaces}, but is to be given {self.spaces}. Use the spaces "
                "and wrappers that it was trained with."
            )
        self._copy_bare = Copier(spec.bare.observation, spec.optional_entries)
        self._copy_wrapped = Copier(self.spaces.observation)
        bare_leaves = dict(leaves(spec.bare.observation))
        self._is_numeric = all(isinstance(leaf, NUMERIC) for leaf in bare_leaves.values())
        self._observation_has_mask = (MASK,) in bare_leaves
        self._learns = spec.learns
        self._replays_actions = spec.replays_actions
        self._mask_key_in_info = None
        if self._loop and self._loop.reads_mask_from_info:
            self._mask_key_in_info = spec.mask_key

    def check(
        self,
        observation: Any,
        reward: Any,
        info: Any,
        *,
        state: Any,
        terminated: bool,
        truncated: bool,
    ) -> StepResult:
        """Return the caller's values, ready for `observe`, or raise `UsageError`."""
        has_ended = terminated or truncated
        if has_ended and not self.is_in_episode:
            raise UsageError("there is no episode to finish. Act first.")
        if not (info is None or isinstance(info, Mapping)):
            raise UsageError(f"info can't be {info!r:.80}. Give a dict, or leave it out.")
        info = dict(info) if info else {}  # Wrappers write to it.
        if self._mask_key_in_info and not has_ended:
            self._check_mask(info.get(self._mask_key_in_info))
        try:
            reward = 0.0 if reward is None else as_reward(reward)
            if not abs(reward) <= (_LARGEST_LEARNED_REWARD if self._learns else _LARGEST_FLOAT32):
                raise BadValue(f"returned the reward {reward}")
            if self._observation_has_mask and MASK in info:
                observation = _add_mask(observation, info[MASK])
            batch = self._copy_bare.from_list(observation)
            if batch is None:
                batch = self._copy_any(observation)
        except BadValue as error:
            raise UsageError(f"the policy was given {error.value}") from None
        if not self._loop:
            observation = batch
        elif self._is_numeric:  # Wrappers take one value, and an env's own objects as they are.
            observation = tree_get(batch, 0)
        else:
            observation = self._copy_bare.complete(observation)
        return StepResult(observation, reward, terminated, truncated, info, state)

    def observe(self, result: StepResult) -> Pending:
        """Begin, continue or end an episode with what the caller's env returned."""
        is_first = not self.is_in_episode
        self.is_in_episode = not (result.terminated or result.truncated)
        if self._loop:
            return self._send_to_loop(result)
        reward = 0.0 if is_first else result.reward
        is_last = not self.is_in_episode
        return Observation(
            result.observation, reward, is_first, result.info, is_last, result.terminated
        )

    def apply_action(self, action: Any, events: Mapping[str, Array], row: int = 0) -> Pending:
        """Answer the pending observation. `events` are those of a batch, of which `row` is ours."""
        if self.journal:
            for name, value in events_of_row(events, row):
                self.journal.add(name, value, {})
        return self._send_to_loop(action) if self._loop else Action(action)

    def check_override(self) -> None:
        """Raise `UsageError` if an action of the caller's own can't be learned from."""
        if self._replays_actions and self._loop:
            self._loop.check_actions_pass()

    def check_preview(self) -> None:
        """Raise `UsageError` if the wrappers are such that `preview` might be wrong."""
        if self._loop:
            self._loop.check_preview()

    def preview(self, action: Any) -> Any:
        """Return what the caller would get for one of the policy's actions, without taking it."""
        with self._guard_output():
            return self._loop.preview(action) if self._loop else action

    def close(self) -> None:
        """Close the wrappers, and any recorder."""
        if self._loop:
            with self._guard_output():
                self._loop.close()

    def _copy_any(self, observation: Any) -> Tree:
        with np.errstate(over="ignore"):  # What is too large becomes infinite, and is refused.
            batch = self._copy_bare(observation)
        if self._learns and _has_infinity(batch):
            raise BadValue("an observation that is infinite. Clip it")
        return batch

    def _check_mask(self, mask: Any) -> None:
        options = count_options(self.spaces.action)
        with suppress(ValueError, TypeError, LookupError):
            if mask is not None and flatten_mask(mask, self.spaces.action).size == options:
                return
        raise UsageError(
            f"this policy was trained with its env's action mask. Give that, with {options} "
            f"entries, as info={{'{self._mask_key_in_info}': mask}}."
        )

    def _send_to_loop(self, message: Any) -> Pending:
        """Give the wrappers a `StepResult` or an action, and check any observation they make."""
        assert self._loop is not None
        with self._guard_output():
            pending = self._loop.send(message)
        if not isinstance(pending, Observation):
            return pending
        try:
            return pending._replace(value=self._copy_wrapped(pending.value))
        except BadValue as error:
            raise UsageError(f"the wrappers {error}") from None


def _has_infinity(batch: Tree) -> bool:
    if type(batch) is np.ndarray:
        return batch.dtype.kind == "f" and bool(np.count_nonzero(np.isinf(batch)))
    return any(_has_infinity(leaf) for _, leaf in tree_leaves(batch))


def _add_mask(observation: Any, mask: Any) -> Any:
    """Put a mask from `info` into the observation, as training did for PettingZoo envs."""
    if isinstance(observation, Mapping) and MASK in observation:
        return observation
    return with_mask(observation, np.hstack(mask) if isinstance(mask, tuple) else mask)
