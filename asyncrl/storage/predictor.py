"""Have a policy act on a caller's own observations, one at a time or in a batch."""

import inspect
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from asyncrl.data import Decision, Policy, Rows
from asyncrl.data.spaces import MASK, NUMERIC, Spaces, has_mask, leaves
from asyncrl.data.trees import Array, Tree, as_array, follow, tree_leaves, tree_map
from asyncrl.envs.masks import flatten_mask, with_mask
from asyncrl.envs.validation import Actions, BadValue, Copier
from asyncrl.errors import UsageError


class Predictor:
    """Checks observations, and makes rows of them for one policy to act on.

    The entries that are named in `optional` may be left out.
    """

    def __init__(self, policy: Policy, spaces: Spaces, optional: Collection[str]) -> None:
        self._policy = policy
        self._copy = Copier(spaces.observation, optional)
        self._actions = Actions(spaces.action)
        self._spaces = spaces
        self._shapes = [
            (path, leaf.shape or ())
            for path, leaf in leaves(spaces.observation)
            if isinstance(leaf, NUMERIC) and path[:1] != (MASK,)
        ]

    def __call__(
        self, observation: Any, state: Tree, *, explore: bool, mask: Any, is_first: Any
    ) -> tuple[Any, Tree]:
        """Do what `TrainedPolicy.predict` does."""
        count = self._count(observation)
        if count is None:
            decision = self._act(self._checked(observation, mask), 1, state, explore, is_first)
            return self._actions.split(decision.action)[0], decision.state
        try:
            rows = [(_row(observation, row, count), _row(mask, row, count)) for row in range(count)]
        except (TypeError, ValueError):
            raise UsageError(
                f"predict was given a batch of {count}, but not every entry and mask has as many."
            ) from None
        batch = tree_map(lambda *parts: np.concatenate(parts), *(self._checked(*r) for r in rows))
        decision = self._act(batch, count, state, explore, is_first)
        return self._actions.fit(decision.action), decision.state

    def _count(self, observation: Any) -> int | None:
        """Return how many observations a batch holds, or None if this is a single one.

        In a batch, each array has one more axis than its space, in front.
        """
        is_bare = self._spaces.mask_key and not isinstance(observation, Mapping)
        for path, shape in self._shapes:
            with suppress(LookupError, TypeError, ValueError):  # That entry may be optional.
                found = np.shape(follow(observation, path[1:] if is_bare else path))
                is_batch = len(found) == len(shape) + 1 and found[1:] == shape and found[0] > 0
                if not is_batch:
                    return None
                if found[0] > 1 or shape:  # A number is often given in an array of one.
                    return int(found[0])
        return None

    def _checked(self, observation: Any, mask: Any) -> Tree:
        try:
            return self._copy(self._masked(observation, mask))
        except BadValue as error:
            raise UsageError(f"predict was given {error.value}") from None

    def _act(self, batch: Tree, count: int, state: Tree, explore: bool, is_first: Any) -> Decision:
        begins = np.full(count, state is None)
        if state is None:
            state = self._policy.initial_state(count)
        elif any(np.shape(leaf)[:1] != (count,) for _, leaf in tree_leaves(state)):
            raise UsageError(
                f"this state is not that of {count} observation(s). Pass what the last predict "
                "returned, or None to begin anew."
            )
        if is_first is not None:
            if np.size(is_first) != count:
                raise UsageError(f"is_first should have an entry for each of the {count} given.")
            begins |= np.asarray(is_first, bool).reshape(count)
            state = _forget(state, self._policy.initial_state(count), begins)
        no = np.zeros(count, bool)
        rows = Rows(
            streams=np.arange(count),
            observation=batch,
            reward=np.zeros(count),
            is_first=begins,
            is_last=no,
            is_terminal=no,
        )
        decision = self._policy.act(rows, state, explore)
        if inspect.iscoroutine(decision):
            decision.close()
        if not isinstance(decision, Decision):
            raise UsageError("this policy's act is async, so predict can't call it. Await act.")
        return decision

    def _masked(self, observation: Any, mask: Any) -> Any:
        """Return the observation with any action mask put where the policy expects it."""
        key = self._spaces.mask_key
        if mask is None and key and not (isinstance(observation, Mapping) and MASK in observation):
            try:
                mask = follow(observation, tuple(key.split("/")))
            except (LookupError, TypeError):
                raise UsageError(
                    "this policy was trained with its env's action mask. Give that as mask=."
                ) from None
        if mask is None:
            return observation
        if not has_mask(self._spaces.observation):
            raise UsageError("this policy was trained with no action mask. Leave out mask=.")
        return with_mask(observation, flatten_mask(mask, self._spaces.action))


def _row(batch: Any, row: int, count: int) -> Any:
    """Return one row of a batch of `count`, whose arrays may be in dicts and tuples."""
    if batch is None:
        return None
    if isinstance(batch, Mapping):
        return {key: _row(part, row, count) for key, part in batch.items()}
    if isinstance(batch, tuple) and not all(isinstance(part, str) for part in batch):
        return tuple(_row(part, row, count) for part in batch)
    if len(batch) != count:
        raise ValueError
    return batch[row]


def _forget(state: Tree, initial: Tree, begins: Array) -> Tree:
    """Return `state`, with the initial one in the rows that begin an episode."""

    def choose(kept: Any, fresh: Any) -> Array:
        kept = as_array(kept)
        return np.where(begins.reshape(-1, *[1] * (kept.ndim - 1)), as_array(fresh), kept)

    return tree_map(choose, state, initial)
