"""Who plays in an evaluation: a checkpoint's policies alone, or in a match with an opponent."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Self

import numpy as np

from asyncrl.algorithms.opponents import Opponent
from asyncrl.config.registry import Component
from asyncrl.data import AgentSpec, Policy
from asyncrl.data.games import DRAW, LOSS, WIN, judge, sides_of
from asyncrl.data.policy_map import PolicyMap
from asyncrl.data.scores import Score
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.envs.wrapper_statistics import as_assignment
from asyncrl.errors import UsageError
from asyncrl.roles.env_rpc import Assignments
from asyncrl.storage.checkpoints import Checkpoint

Outcome = Literal["win", "draw", "loss"]
_OUTCOMES: dict[float, Outcome] = {WIN: "win", DRAW: "draw", LOSS: "loss"}
_PolicyFactory = Callable[[AgentSpec], Policy]
_THEIRS = "against:"  # Begins the opponent's policies' names. No policy of a run has a colon.


@dataclass(frozen=True, kw_only=True)
class PolicyAssignment:
    """The policies that an evaluation plays, their weights, and which agents each acts for."""

    spaces: Spaces | None
    """The spaces that the env must have, with any policy map. None accepts any."""
    policy: Component
    weights: dict[str, Array]
    assigned: Assignments = field(default_factory=dict)
    """What to set in the envs, by the name of the attribute and by the index of an env."""
    sides: Array | None = None
    """In a match, the side of each of the env's agents."""
    our_side: int = 0

    @classmethod
    def of(cls, checkpoint: Checkpoint, policy: Component, attributes: Assignments) -> Self:
        """Return a checkpoint's own, whose envs get its wrappers' statistics and `attributes`."""
        return cls(
            spaces=checkpoint.spaces,
            policy=policy,
            weights=checkpoint.snapshot.weights,
            assigned=attributes | as_assignment(checkpoint.wrapper_statistics),
        )

    @property
    def is_match(self) -> bool:
        """Whether there is an opponent."""
        return self.sides is not None

    def judge(self, score: Score) -> tuple[Score, Outcome]:
        """Return our side's score in an episode of a match, and how it did against the best other.

        A crashed episode is a loss.
        """
        assert self.sides is not None
        ours, result = judge(
            np.array(score.agent_returns or [0.0] * len(self.sides)), self.sides, self.our_side
        )
        return score._replace(episode_return=ours), "loss" if score.crashed else _OUTCOMES[result]


def arrange_match(own: PolicyAssignment, opponent: Opponent) -> list[PolicyAssignment]:
    """Return an assignment for each side that `own` can play. `opponent` takes all the others."""
    spaces = own.spaces
    assert spaces is not None
    our_map = spaces.policy_map
    if our_map is None or not sides_of(spaces).any():
        raise UsageError(
            "this run's env has one agent, so there is nobody to play against. An id that is a "
            "tuple is read as (sub-step, agent)."
        )
    opponent.check_spaces(spaces)
    their_map = opponent.policy_map(our_map)
    both = replace(
        own,
        policy=replace(own.policy, value=partial(_build_either, own.policy.value, opponent)),
        weights=own.weights | {_THEIRS + name: x for name, x in opponent.weights.items()},
    )
    sides = sides_of(spaces)
    random = our_map.random + [_THEIRS + name for name in their_map.random]
    assignments = []
    for our_side in range(sides.max() + 1):
        table = {
            agent: our_map.table[agent] if side == our_side else _THEIRS + their_map.table[agent]
            for agent, side in zip(our_map.table, sides, strict=True)
        }
        # A side that the run itself left to random policies says nothing about it.
        if any(name not in random and not name.startswith(_THEIRS) for name in table.values()):
            mapped = replace(spaces, policy_map=PolicyMap(table, frozen=[], random=random))
            assignments.append(replace(both, spaces=mapped, sides=sides, our_side=our_side))
    return assignments


def _build_either(ours: _PolicyFactory, opponent: Opponent, spec: AgentSpec) -> Policy:
    """Build one of our policies, or by its name one of the opponent's."""
    if spec.name.startswith(_THEIRS):
        return opponent.build_member(spec.name.removeprefix(_THEIRS), spec)
    return ours(spec)
