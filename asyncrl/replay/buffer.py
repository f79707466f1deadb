"""The replay buffer: unrolls in, and transitions or sequences out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from asyncrl.data.rows import STATE, Unrolls
from asyncrl.data.samples import Samples, Sequences, Transitions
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
    """All that a replay is built from. Without a `length`, it gives transitions."""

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
        self.storage = storage = Storage(spec.capacity)
        self._rng = rng = np.random.default_rng(spec.seed)
        self._lead = spec.frames - 1
        self._span = self._lead + (spec.context + spec.length if spec.length else spec.n_step + 1)
        if spec.selector == "prioritized":
            self.selector: Uniform = Prioritized(storage, rng, spec.alpha)
        else:
            self.selector = (Fifo if spec.selector == "fifo" else Uniform)(storage, rng)

    @property
    def available(self) -> float:
        """How many samples can be drawn now. It is infinite if they may repeat."""
        return self.selector.available

    def add(self, unrolls: Unrolls) -> None:
        """Store all but the last row of each, which comes again as the first of the next."""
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
        ids = self.storage.walk(keys, self._span - 1)[self._lead :]
        return (self._sequences if self.spec.length else self._transitions)(keys, weight, ids)

    def prioritize(self, keys: Array, priorities: Array) -> None:
        """Give the samples with these keys new priorities, if the selector uses any."""
        self.selector.prioritize(keys, priorities)

    def report_batch(self, count: int, length: int) -> Sequences | None:
        """Return sequences for a report, if any that long are found. No selector is disturbed."""
        held, rng = self.storage.ids, self._rng.spawn(1)[0]
        if not held:
            return None
        keys = rng.integers(held.start, held.stop, count * _REPORT_TRIES)
        # One row more shows that even a lone row is not a blank.
        paths = self.storage.walk(keys, self._lead + self.spec.context + length)
        if not len(whole := paths[-1].nonzero()[0]):
            return None
        paths = paths[:-1, np.resize(whole, count)]
        return self._sequences(paths[0], np.ones(count, np.float32), paths[self._lead :])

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
        """Return all but the rows."""
        state = {"selector": self.selector.save(), "rng": self._rng.bit_generator.state}
        return state | {"items": self._describe_items(), "rows": self._describe_rows()}

    def load(self, state: Mapping[str, Any]) -> None:
        """Take up what `save` returned, once the rows are back."""
        if self.storage.columns and state["rows"] != self._describe_rows():
            raise UsageError(
                f"replay holds rows stored with {state['rows']}, so it can't go on with "
                f"{self._describe_rows()}. Leave that as it was, or {BEGIN_EMPTY}."
            )
        self._rng.bit_generator.state = state["rng"]
        if state["items"] == self._describe_items():
            self.selector.load(state["selector"])

    def _describe_rows(self) -> str:
        return f"replay.frames={self.spec.frames} and {'a' if self.spec.context else 'no'} context"

    def _describe_items(self) -> list[Any]:
        return [self.spec.selector, self._span, self.spec.length]

    def _insert(self, rows: dict[str, Tree]) -> None:
        storage = self.storage
        self.selector.clear(ids := storage.append(rows))
        paths = storage.walk(ids, 1 - self._span)  # Each new row is the last of an item.
        keys = paths[-1]
        if not self.spec.length:  # The action must have been carried out.
            keys = keys * ~storage.take(storage.columns["is_first"], paths[self.spec.n_step - 1])
        self.selector.add(keys[keys > 0])

    def _transitions(self, keys: Array, weight: Array, ids: Array) -> Transitions:
        storage, columns, gamma = self.storage, self.storage.columns, self.spec.gamma
        taken = np.logical_and.accumulate(~storage.take(columns["is_first"], ids[1:]))
        steps = taken.sum(0)
        last = ids[steps, np.arange(len(keys))]
        rewards = storage.take(columns["reward"], ids[1:]) * taken
        return Transitions(
            keys=keys,
            weight=weight,
            **storage.take({n: columns[n] for n in ("streams", "action", "extras")}, ids[0]),
            observation=self._frames.observe(storage, ids[0]),
            reward=gamma ** np.arange(len(taken)) @ rewards,
            discount=gamma**steps * ~storage.take(columns["is_terminal"], last),
            next_observation=self._frames.observe(storage, last),
        )

    def _sequences(self, keys: Array, weight: Array, ids: Array) -> Sequences:
        storage, columns = self.storage, self.storage.columns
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
