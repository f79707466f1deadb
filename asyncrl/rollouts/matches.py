"""Who plays in an evaluation: a checkpoint's policies alone, or in a match against an opponent's.

A side is one player in an env of many agents. It is one agent, or in a structured env, all the
sub-steps of one.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

from asyncrl.algorithms.joint_policy import member_spec
from asyncrl.config.registry import Component
from asyncrl.data import AgentSpec, Policy
from asyncrl.data.joint import split_spaces
from asyncrl.data.policy_map import PolicyMap
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.scores import Score
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.envs.wrapper_statistics import as_assignment
from asyncrl.errors import UsageError
from asyncrl.roles.env_rpc import Assignments
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.load_policy import check_checkpoint, policy_class, stored_agent
from asyncrl.storage.trust import TO_ACT

Outcome = Literal["win", "draw", "loss"]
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
    sides: list[Any] | None = None
    """In a match, the side of each of the env's agents."""
    our_side: Any = None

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
        totals = dict.fromkeys(self.sides, 0.0)
        for side, value in zip(self.sides, score.agent_returns, strict=True):
            if not math.isnan(value):
                totals[side] += value
        ours = totals.pop(self.our_side)
        best_other = max(totals.values())
        our_score = score._replace(episode_return=ours)
        if score.crashed or ours < best_other:
            return our_score, "loss"
        return our_score, "win" if ours > best_other else "draw"


def arrange_match(
    own: PolicyAssignment, against: str | os.PathLike[str], *, trust: bool
) -> list[PolicyAssignment]:
    """Return an assignment for each side that `own` can play. The opponent takes all the others.

    `against` is "random", or a run or a checkpoint of the same env.
    """
    spaces = own.spaces
    assert spaces is not None
    our_map = spaces.policy_map
    sides = [_side_of(agent) for agent in split_spaces(spaces)] if our_map else []
    if our_map is None or len(set(sides)) < 2:
        raise UsageError(
            "this run's env has one agent, so there is nobody to play against. An id that is a "
            "tuple is read as (sub-step, agent)."
        )
    if against == "random":
        both = own
        their_map = replace(our_map, random=our_map.policies)
    else:
        both, their_map = _add_opponent(own, against, trust=trust)

    random = our_map.random + [_THEIRS + name for name in their_map.random]
    assignments = []
    for our_side in dict.fromkeys(sides):
        table = {
            agent: our_map.table[agent] if side == our_side else _THEIRS + their_map.table[agent]
            for agent, side in zip(our_map.table, sides, strict=True)
        }
        # A side that the run itself left to random policies says nothing about it.
        if any(name not in random and not name.startswith(_THEIRS) for name in table.values()):
            mapped = replace(spaces, policy_map=PolicyMap(table, frozen=[], random=random))
            assignments.append(replace(both, spaces=mapped, sides=sides, our_side=our_side))
    return assignments


def _side_of(agent: Any) -> Any:
    return agent[-1] if isinstance(agent, tuple) else agent


def _add_opponent(
    own: PolicyAssignment, against: str | os.PathLike[str], *, trust: bool
) -> tuple[PolicyAssignment, PolicyMap]:
    """Return `own` with another checkpoint's policies and weights added, and that one's map."""
    path, other = checkpoints.locate(against)
    check_checkpoint(path, other, TO_ACT, {}, trust=trust)
    if other.spaces != own.spaces or other.spaces.policy_map is None:
        raise UsageError(f"{against} has other agents or spaces. Give a run of the same env.")
    their_weights = {_THEIRS + name: array for name, array in other.snapshot.weights.items()}
    build_either = partial(
        _build_either,
        ours=own.policy.value,
        theirs=policy_class(other, None).value,
        their_agent=stored_agent(other, 0),
    )
    both = replace(
        own, policy=replace(own.policy, value=build_either), weights=own.weights | their_weights
    )
    return both, other.spaces.policy_map


def _build_either(
    spec: AgentSpec, *, ours: _PolicyFactory, theirs: _PolicyFactory, their_agent: AgentTemplate
) -> Policy:
    """Build one of our policies, or by its name one of the opponent's, with that run's settings."""
    if not spec.name.startswith(_THEIRS):
        return ours(spec)
    spaces = Spaces(spec.observation_space, spec.action_space)
    return theirs(member_spec(replace(their_agent, seed=spec.seed), spaces, spec.name))
