"""The replay buffer: unrolls in, and transitions or sequences out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from asyncrl.data.rows import ENV_STATE, NEXT_ENV_STATE, STATE, Unrolls
from asyncrl.data.samples import Samples, Sequences, Transitions, sum_steps
from asyncrl.data.spaces import Space
from asyncrl.data.trees import Array, Tree, tree_get, tree_map
from asyncrl.errors import UsageError
from asyncrl.replay.frames import Frames
from asyncrl.replay.selectors import Fifo, Prioritized, Uniform
from asyncrl.replay.storage import BEGIN_EMPTY, Storage, check_room

_FLAGS = ("reward", "is_first", "is_last", "is_terminal")
_REPORT_TRIES = 8  # Starts that are tried for each sequence of a report.


@dataclass(frozen=True)
class ReplaySpec:
    """All that a `Buffer` is built from. It gives sequences of `length`, or else transitions."""

    observation_space: Space
    capacity: int
    seed: int = 0
    selector: Literal["uniform", "fifo", "prioritized"] = "uniform"
    alpha: float = 0.6
    frames: int = 1
    n_step: int = 1
    gamma: float = 0.99
    length: int | None = None
    context: int = 0
    evaluation: bool = False


class Buffer:
    """A replay buffer: one ring of rows for all streams, from which a selector draws items.

    An item is the rows that one sample needs: older frames, context, and then its own.

    To make a replay of your own, subclass this, and give the class as `replay.factory`.
    Only `spec`, `available`, `add`, `sample`, `prioritize`, `save` and `load` are public.
    """

    def __init__(self, spec: ReplaySpec) -> None:
        self.spec = spec
        self._frames = Frames(spec.observation_space, spec.frames)
        check_room(spec.capacity, self._frames.row_bytes)
        self.storage = Storage(spec.capacity)
        self._rng = np.random.default_rng(spec.seed)
        self._older_frames = spec.frames - 1  # An item's first rows give only these.
        sample_rows = spec.context + spec.length if spec.length else spec.n_step + 1
        self._item_rows = self._older_frames + sample_rows
        if spec.selector == "prioritized":
            self.selector: Uniform = Prioritized(self.storage, self._rng, spec.alpha)
        elif spec.selector == "fifo":
            self.selector = Fifo(self.storage, self._rng)
        else:
            self.selector = Uniform(self.storage, self._rng)

    @property
    def available(self) -> float:
        """How many samples can be drawn now. It is infinite if they may repeat."""
        return self.selector.available

    def add(self, unrolls: Unrolls) -> None:
        """Store unrolls, less the last row of each, which comes again as the next one's first."""
        observation, after_zeros = self._frames.strip(unrolls)
        columns = {name: getattr(unrolls, name)[:-1] for name in _FLAGS} | {
            "streams": np.broadcast_to(unrolls.streams, after_zeros.shape),
            "observation": observation,
            "after_zeros": after_zeros,
            "action": unrolls.action,
            "extras": unrolls.extras,
            "version": unrolls.version,
        }
        self._insert(tree_map(lambda x: x.reshape(after_zeros.size, *x.shape[2:]), columns))

    def sample(self, count: int, beta: float = 1.0) -> Samples:
        """Draw `count` samples. Their weights undo the share `beta` of the selector's bias."""
        keys, chances = self.selector.draw(count)
        weight = ((chances.min() / chances) ** beta).astype(np.float32)
        ids = self.storage.walk(keys, self._item_rows - 1)[self._older_frames :]
        if self.spec.length:
            return self._sequences(keys, weight, ids)
        return self._transitions(keys, weight, ids)

    def prioritize(self, keys: Array, priorities: Array) -> None:
        """Give the samples with these keys new priorities, if the selector uses any."""
        self.selector.prioritize(keys, priorities)

    def report_batch(self, count: int, length: int) -> Sequences | None:
        """Return sequences for a report, if any that long are found. No selector is disturbed."""
        held = self.storage.ids
        [rng] = self._rng.spawn(1)
        if not held:
            return None
        keys = rng.integers(held.start, held.stop, count * _REPORT_TRIES)
        # Walk one row further than is needed. An id that `skip_to` left blank has no next row, so
        # it can't pass for a sequence of one.
        paths = self.storage.walk(keys, self._older_frames + self.spec.context + length)
        whole = np.flatnonzero(paths[-1])
        if not len(whole):
            return None
        paths = paths[:-1, np.resize(whole, count)]
        return self._sequences(paths[0], np.ones(count, np.float32), paths[self._older_frames :])

    def export(self, ids: range) -> dict[str, Tree]:
        """Return a copy of those rows, as they are stored."""
        return dict(self.storage.take(self.storage.columns, np.arange(ids.start, ids.stop)))

    def restore(self, ids: range, rows: dict[str, Tree]) -> None:
        """Put back what `export` returned, the oldest first. Rows may be missing in between."""
        self.skip_to(ids.start)
        for start in range(0, len(ids), self.spec.capacity):
            self._insert(tree_get(rows, slice(start, start + self.spec.capacity)))

    def skip_to(self, stop: int) -> None:
        """Make `stop` the id of the next row."""
        if stop > self.storage.ids.stop:
            self.selector.clear(self.storage.skip_to(stop))

    def save(self) -> dict[str, Any]:
        """Return the buffer's state without its rows, which an `Archive` saves."""
        state = {"selector": self.selector.save(), "rng": self._rng.bit_generator.state}
        return state | {"items": self._describe_items(), "rows": self._describe_rows()}

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore the state that `save` returned, once the rows are back.

        The selector's state is dropped if the selector or the size of an item has changed.
        """
        if self.storage.columns and state["rows"] != self._describe_rows():
            raise UsageError(
                f"replay holds rows stored with {state['rows']}, so it can't go on with "
                f"{self._describe_rows()}. Leave that as it was, or {BEGIN_EMPTY}."
            )
        self._rng.bit_generator.state = state["rng"]
        if state["items"] == self._describe_items():
            self.selector.load(state["selector"])

    def _describe_rows(self) -> str:
        """Describe what the stored rows depend on. Checkpoints hold this text, so it must stay."""
        return f"replay.frames={self.spec.frames} and {'a' if self.spec.context else 'no'} context"

    def _describe_items(self) -> list[Any]:
        """List what the selector's saved state depends on. Checkpoints hold this too."""
        return [self.spec.selector, self._item_rows, self.spec.length]

    def _insert(self, rows: dict[str, Tree]) -> None:
        """Append rows, and tell the selector which items they overwrite and which they complete."""
        storage = self.storage
        ids = storage.append(rows)
        self.selector.clear(ids)
        paths = storage.walk(ids, 1 - self._item_rows)  # Each new row is the last of an item.
        keys = paths[-1]
        if not self.spec.length:
            # If the next row opens an episode, the action was never carried out. Key 0 is no item.
            keys = keys * ~storage.take(storage.columns["is_first"], paths[self.spec.n_step - 1])
        self.selector.add(keys[keys > 0])

    def _transitions(self, keys: Array, weight: Array, ids: Array) -> Transitions:
        """Gather n-step transitions from the rows `ids`, [n_step + 1, N].

        Each stops early at the end of its episode.
        """
        storage = self.storage
        columns = storage.columns
        after = storage.take({name: columns[name] for name in _FLAGS}, ids[1:])
        reward, discount, steps = sum_steps(
            after["reward"], after["is_terminal"], ~after["is_first"], self.spec.gamma
        )
        last = ids[steps, np.arange(len(keys))]
        first = storage.take({n: columns[n] for n in ("streams", "action", "extras")}, ids[0])
        if ENV_STATE in columns["extras"]:
            first["extras"][NEXT_ENV_STATE] = storage.take(columns["extras"][ENV_STATE], last)
        return Transitions(
            keys=keys,
            weight=weight,
            **first,
            observation=self._frames.observe(storage, ids[0]),
            reward=reward,
            discount=discount,
            next_observation=self._frames.observe(storage, last),
        )

    def _sequences(self, keys: Array, weight: Array, ids: Array) -> Sequences:
        """Gather sequences from the rows `ids`, [context + length, N]."""
        storage = self.storage
        columns = storage.columns
        extras = dict(columns["extras"])
        return Sequences(
            streams=storage.take(columns["streams"], ids[0]),
            keys=keys,
            weight=weight,
            state=storage.take(extras.pop(STATE, ()), ids[0]),
            observation=self._frames.observe(storage, ids),
            extras=storage.take(extras, ids),
            **storage.take({n: columns[n] for n in (*_FLAGS, "action", "version")}, ids),
            context=self.spec.context,
        )
