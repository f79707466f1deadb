"""The pool of opponents for self-play, as its learner keeps it.

Opponents are drawn by prioritised fictitious self-play (Vinyals et al., 2019): the worse the policy
scores against one, the more often they meet. The pool travels to the policy among the weights.
"""

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncrl.algorithms.joint_learner import JointLearner
from asyncrl.data import AgentSpec, Batch, Learner
from asyncrl.data.games import CURRENT, DRAW, WIN, finished_games, sides_of
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.samples import PolicySamples
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.stats.metrics import RATING, SELF_PLAY

POOL = "opponents:"
"""Begins the names of the weights that describe the pool. No policy's name has a colon."""
NUMBERS, CHANCES = f"{POOL}numbers", f"{POOL}chances"
"""Among the weights: the opponents that may be drawn, and how likely each is."""
CHECKSUMS = f"{POOL}checksums"
"""And of each one's weights. A learner that was restarted may give a number to a second version."""
_SAVED = "self_play"
_REMEMBERED_GAMES = 50  # Roughly how many a score against one opponent is a mean of.
_SHOWN_GAMES = 500  # Behind the rates of wins and draws.
_LEAST_PRIORITY = 0.01  # So that an opponent that is beaten is still met now and then.
_ELO_STEP = 2.0
_ELO_SCALE = 400.0


@dataclass(frozen=True, kw_only=True)
class OpponentPoolSpec:
    """The settings of `self_play`. `fixed` has the labels of its `opponents`."""

    size: int
    every: int
    current: float
    fixed: tuple[str, ...]


@dataclass
class _Member:
    """One opponent, and how the policy has lately done against it."""

    rating: float
    score: float = DRAW
    win_rate: float = 0.0
    games: int = 0

    def add_game(self, score: float) -> None:
        self.games += 1
        self.score += (score - self.score) / min(self.games + 1, _REMEMBERED_GAMES)
        self.win_rate += ((score == WIN) - self.win_rate) / min(self.games, _REMEMBERED_GAMES)


class OpponentPool:
    """Past versions of the weights and fixed opponents, with a score against each and Elo ratings.

    The first version is rated 0, and each later one keeps the rating that the policy had then. A
    game against one moves the policy's rating, and one against a fixed opponent only that one's.
    """

    def __init__(self, spec: OpponentPoolSpec) -> None:
        self._spec = spec
        self._rating = 0.0
        self._members = {-number: _Member(0.0) for number in range(1, len(spec.fixed) + 1)}
        self._versions: dict[int, dict[str, Array]] = {}
        self._checksums: dict[int, int] = {}
        self._next_number = CURRENT + 1
        self._next_at = 0  # In env steps.
        self._recent: deque[float] = deque(maxlen=_SHOWN_GAMES)

    def add_game(self, opponent: int, score: float) -> None:
        """Count a game, unless its opponent has since left the pool."""
        member = self._members.get(opponent)
        if member is None:
            return
        member.add_game(score)
        self._recent.append(score)
        expected = 1 / (1 + 10 ** ((member.rating - self._rating) / _ELO_SCALE))
        if opponent in self._versions:
            self._rating += _ELO_STEP * (score - expected)
        else:
            member.rating -= _ELO_STEP * (score - expected)

    def add_version_if_due(self, env_steps: int, weights: Callable[[], dict[str, Array]]) -> None:
        """Add the policy as it is now. An older version leaves if there is no room."""
        if env_steps < self._next_at or not self._spec.size:
            return
        self._next_at = (env_steps // self._spec.every + 1) * self._spec.every
        self._shrink_to(self._spec.size - 1)
        copy = {name: np.array(array) for name, array in weights().items()}
        self._add_version(self._next_number, _Member(self._rating), copy)
        self._next_number += 1

    def weights(self) -> dict[str, Array]:
        """Return what the policy needs in order to draw opponents, and to play the past ones."""
        scores = np.array([member.score for member in self._members.values()])
        priorities = (1 - scores) ** 2 + _LEAST_PRIORITY
        current = self._spec.current if self._members else 1.0
        numbers = [CURRENT, *self._members]
        weights = {
            NUMBERS: np.array(numbers),
            CHECKSUMS: np.array([self._checksums.get(number, 0) for number in numbers]),
            CHANCES: np.append(current, (1 - current) * priorities / priorities.sum()),
        }
        for number, version in self._versions.items():
            weights |= {f"{POOL}{number}/{name}": array for name, array in version.items()}
        return weights

    def metrics(self) -> dict[str, float]:
        metrics = {f"{SELF_PLAY}pool": float(len(self._versions))}
        if self._versions:
            metrics[RATING] = self._rating
        if self._recent:
            metrics[f"{SELF_PLAY}win_rate"] = self._recent.count(WIN) / len(self._recent)
            metrics[f"{SELF_PLAY}draw_rate"] = self._recent.count(DRAW) / len(self._recent)
        for number, label in enumerate(self._spec.fixed, 1):
            if self._members[-number].games:
                metrics[f"{SELF_PLAY}against/{label}/win_rate"] = self._members[-number].win_rate
        return metrics

    def save(self) -> dict[str, Any]:
        """Return all that resuming needs. The keys are stored in checkpoints."""
        fixed = enumerate(self._spec.fixed, 1)
        return {
            "rating": self._rating,
            "next": [self._next_number, self._next_at],
            "recent": list(self._recent),
            "fixed": {label: dict(vars(self._members[-number])) for number, label in fixed},
            "versions": [
                {"number": number, "record": dict(vars(self._members[number])), "weights": weights}
                for number, weights in self._versions.items()
            ],
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `save` returned. The settings may have changed since."""
        self._rating = state["rating"]
        self._next_number, self._next_at = state["next"]
        self._recent.extend(state["recent"])
        for number, label in enumerate(self._spec.fixed, 1):
            if label in state["fixed"]:
                self._members[-number] = _Member(**state["fixed"][label])
        for version in state["versions"]:
            self._add_version(version["number"], _Member(**version["record"]), version["weights"])
        self._shrink_to(self._spec.size)

    def _add_version(self, number: int, member: _Member, weights: dict[str, Array]) -> None:
        self._members[number] = member
        self._versions[number] = weights
        self._checksums[number] = zlib.crc32(b"".join(x.tobytes() for x in weights.values()))

    def _shrink_to(self, size: int) -> None:
        """Thin the versions out, so that they span the whole run, and are densest at its end.

        Dropping those that are beaten would lose the very strategies that a circle comes back to.
        """
        while len(self._versions) > size:
            numbers = np.array(list(self._versions))
            neighbours = np.concatenate([[CURRENT], numbers, [self._next_number]])
            gap_left = neighbours[2:] - neighbours[:-2]
            leaving = int(numbers[np.argmin(gap_left / np.sqrt(self._next_number - numbers))])
            del self._versions[leaving], self._members[leaving], self._checksums[leaving]


def metric_names(labels: list[str], *, is_rated: bool) -> list[str]:
    """Return the metrics that a pool comes to have, given the labels of its fixed opponents."""
    names = ["pool", "win_rate", "draw_rate", *(f"against/{label}/win_rate" for label in labels)]
    if is_rated:
        names.append("rating")
    return [SELF_PLAY + name for name in names]


class SelfPlayLearner(JointLearner):
    """A `JointLearner` that also keeps a pool of opponents."""

    def __init__(
        self,
        build: Callable[[AgentSpec], Learner],
        agent: AgentTemplate,
        spaces: Spaces,
        pool: OpponentPoolSpec,
    ) -> None:
        super().__init__(build, agent, spaces)
        self._pool = OpponentPool(pool)
        self._sides = sides_of(spaces)

    def learn(self, batch: Batch | PolicySamples) -> Iterator[Mapping[str, Any]]:
        """Count the games that have ended, and learn from the policy's own moves."""
        if isinstance(batch, Batch):
            games, env_steps = finished_games(batch, self._sides), batch.env_steps
        else:
            games, env_steps = batch.games, batch.samples.env_steps
        for opponent, score in games:
            self._pool.add_game(opponent, score)
        self._pool.add_version_if_due(env_steps, super().weights)
        of_pool = self._pool.metrics()
        for metrics in super().learn(batch):
            yield {**metrics, **of_pool}

    def weights(self) -> dict[str, Array]:
        return super().weights() | self._pool.weights()

    def save(self) -> dict[str, Any]:
        return super().save() | {_SAVED: {POOL: self._pool.save()}}

    def load(self, state: Mapping[str, Any]) -> None:
        super().load(state)
        if _SAVED in state:
            self._pool.load(state[_SAVED][POOL])
