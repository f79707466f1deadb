"""Act in self-play: the policy has one side of each game, and an opponent has the others."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from asyncrl.algorithms.joint_policy import JointPolicy, weights_of
from asyncrl.algorithms.opponent_pool import CHANCES, CHECKSUMS, NUMBERS, POOL
from asyncrl.algorithms.opponents import Opponent
from asyncrl.data import AgentSpec, Decision, Policy, Rows
from asyncrl.data.games import CURRENT, OPPONENT, OWN, learning_sides, sides_of
from asyncrl.data.joint import split_spaces
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.rows import slice_rows
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array, Tree, tree_get, tree_map, tree_put


@dataclass(slots=True)
class _Game:
    """The episode that one env has under way."""

    count: int
    """Of this env's episodes, by which its sides rotate."""
    number: int
    opponent: JointPolicy | None
    """It is held here, so that it outlasts its place in the pool. None is the policy itself."""
    memory: Tree


class SelfPlayPolicy:
    """A `JointPolicy` whose episodes each have an opponent, drawn as the weights say.

    Each opponent acts in one batch for all its games. Weights that have no pool play themselves.
    """

    def __init__(
        self,
        kind: Callable[[AgentSpec], Policy],
        agent: AgentTemplate,
        spaces: Spaces,
        fixed: Sequence[Opponent],
    ) -> None:
        self._kind = kind
        self._agent = agent
        self._spaces = spaces
        self._own = JointPolicy(kind, agent, spaces)
        self._agents = list(split_spaces(spaces))
        self._sides = sides_of(spaces)
        self._seats = learning_sides(spaces)
        self._rng = np.random.default_rng(derive_seed(agent.seed, "opponents"))
        self._opponents = {
            -number: opponent.build(self._seeded(-number), spaces)
            for number, opponent in enumerate(fixed, 1)
        }
        self._checksums = dict.fromkeys(self._opponents, 0)
        self._is_async = any(opponent.is_async for opponent in self._opponents.values())
        self._games: dict[int, _Game] = {}  # By the env's stream.

    def initial_state(self, count: int) -> Tree:
        return self._own.initial_state(count)

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Load the policy's own weights, and those of any version that has joined the pool."""
        self._own.set_weights(weights)
        self._numbers = weights.get(NUMBERS, np.array([CURRENT])).tolist()
        self._thresholds = np.cumsum(weights.get(CHANCES, np.ones(1)))[:-1]
        if NUMBERS not in weights:
            return
        checksums = dict(zip(self._numbers, weights[CHECKSUMS].tolist(), strict=True))
        kept = {
            number: opponent
            for number, opponent in self._opponents.items()
            if checksums.get(number) == self._checksums[number]
        }
        self._checksums = checksums
        self._opponents = {
            number: kept.get(number) or self._build_version(number, weights)
            for number in self._numbers
            if number != CURRENT
        }

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision | Awaitable[Decision]:
        """Have each agent played by the policy or by its env's opponent, which always explores."""
        each = zip(rows.streams.tolist(), rows.is_first.tolist(), strict=True)
        games = [self._game_of(stream, is_first) for stream, is_first in each]
        numbers = np.array([game.number for game in games])
        seats = np.array([self._seats[game.count % len(self._seats)] for game in games])
        is_own = (self._sides == seats[:, None]) | (numbers == CURRENT)[:, None]
        observation = rows.observation
        to_move = observation["present"] & ~observation["is_last"] & ~is_own

        answers: list[Any] = [
            self._own.act(_only(rows, observation["present"] & is_own), state, explore)
        ]
        turns = []  # For each opponent that is to move, the envs in which it is.
        has_move = to_move.any(1)
        for number in np.unique(numbers[has_move]):
            envs = has_move & (numbers == number)
            own_games = [games[env] for env in np.flatnonzero(envs)]
            opponent = own_games[0].opponent
            assert opponent is not None
            memory = tree_map(lambda *parts: np.concatenate(parts), *(g.memory for g in own_games))
            answers.append(opponent.act(slice_rows(_only(rows, to_move), envs), memory, True))
            turns.append(np.flatnonzero(envs))

        def combine(own: Decision, *theirs: Decision) -> Decision:
            for envs, decision in zip(turns, theirs, strict=True):
                self._take_moves(own, decision, envs, to_move[envs])
                for index, env in enumerate(envs if decision.state else ()):
                    games[env].memory = tree_get(decision.state, slice(index, index + 1))
            return replace(own, extras=own.extras | {OPPONENT: numbers, OWN: is_own})

        async def finish() -> Decision:
            return combine(*[await x if inspect.isawaitable(x) else x for x in answers])

        return finish() if self._is_async or self._own.is_async else combine(*answers)

    def _take_moves(self, into: Decision, theirs: Decision, envs: Array, moved: Array) -> None:
        """Copy an opponent's actions in `envs`, for the agents that `moved`, [envs, agents]."""
        for index in np.flatnonzero(moved.any(0)):
            agent, chosen = self._agents[index], moved[:, index]
            tree_put(into.action[agent], envs[chosen], tree_get(theirs.action[agent], chosen))

    def _game_of(self, stream: int, is_first: bool) -> _Game:
        game = self._games.get(stream)
        if game is None or is_first:
            number = self._numbers[np.searchsorted(self._thresholds, self._rng.random(), "right")]
            opponent = self._opponents.get(number)
            count = stream if game is None else game.count + 1
            memory = opponent.initial_state(1) if opponent else ()
            game = self._games[stream] = _Game(count, number, opponent, memory)
        return game

    def _build_version(self, number: int, weights: Mapping[str, Array]) -> JointPolicy:
        version = JointPolicy(self._kind, self._seeded(number), self._spaces)
        version.set_weights(weights_of(f"{POOL}{number}", weights))
        return version

    def _seeded(self, number: int) -> AgentTemplate:
        return replace(self._agent, seed=derive_seed(self._agent.seed, f"opponent {number}"))


def _only(rows: Rows, present: Array) -> Rows:
    """Return joint rows in which only those agents are `present`."""
    return replace(rows, observation=rows.observation | {"present": present})
