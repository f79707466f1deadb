"""Set a checkpoint's policies against an opponent's, in each seat of an env of many agents."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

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

Maker = Callable[[AgentSpec], Policy]
_THEIRS = "against:"  # No policy of a run has a colon in its name.


@dataclass(frozen=True)
class PolicyAssignment:
    """Who plays: a roster in `spaces`, and the policies that it names."""

    spaces: Spaces | None
    policy: Component
    weights: dict[str, Array]
    seats: list[Any] | None = None
    """In a contest, each agent's seat."""
    ours: Any = None
    assigned: Assignments = field(default_factory=dict)
    """What to set in the envs, by the name of the attribute and by the index of an env."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, policy: Component, attributes: Assignments) -> Self:
        """Return a checkpoint's own, whose envs get its wrappers' statistics and `attributes`."""
        assigned = attributes | as_assignment(checkpoint.wrapper_statistics)
        return cls(checkpoint.spaces, policy, checkpoint.snapshot.weights, assigned=assigned)

    def judge(self, score: Score) -> tuple[Score, int]:
        """Return our own score; and 1, 0 or -1 as it is over, at or under the best other seat's.

        A crashed episode is a loss.
        """
        assert self.seats is not None
        totals = dict.fromkeys(self.seats, 0.0)
        for seat, value in zip(self.seats, score.agent_returns, strict=True):
            totals[seat] += 0.0 if math.isnan(value) else value
        own, best = totals.pop(self.ours), max(totals.values())
        outcome = -1 if score.crashed else (own > best) - (own < best)
        return score._replace(episode_return=own), outcome


def contest(
    checkpoint: Checkpoint, policy: Component, against: str | os.PathLike[str], *, trust: bool
) -> list[PolicyAssignment]:
    """Return a lineup for each seat that we can take. The opponent takes all the others."""
    spaces, ours, weights = (
        checkpoint.spaces,
        checkpoint.spaces.policy_map,
        checkpoint.snapshot.weights,
    )
    # The sub-steps of one agent in a structured env share a seat.
    seats = [a[-1] if isinstance(a, tuple) else a for a in (split_spaces(spaces) if ours else ())]
    if ours is None or len(set(seats)) < 2:
        raise UsageError(
            "this run's env has one agent, so there is nobody to play against. An id that is a "
            "tuple is read as (sub-step, agent)."
        )
    theirs = replace(ours, random=ours.policies)
    if against != "random":
        path, other = checkpoints.locate(against)
        check_checkpoint(path, other, TO_ACT, {}, trust=trust)
        if other.spaces != spaces or other.spaces.policy_map is None:
            raise UsageError(f"{against} has other agents or spaces. Give a run of the same env.")
        theirs = other.spaces.policy_map
        weights = weights | {_THEIRS + name: x for name, x in other.snapshot.weights.items()}
        rival = policy_class(other, None).value, stored_agent(other, 0)
        policy = replace(policy, value=partial(_build_either, policy.value, *rival))
    random = ours.random + [_THEIRS + name for name in theirs.random]
    assignments = []
    for seat in dict.fromkeys(seats):
        table = {
            agent: ours.table[agent] if own == seat else _THEIRS + theirs.table[agent]
            for agent, own in zip(ours.table, seats, strict=True)
        }
        if any(name not in random and not name.startswith(_THEIRS) for name in table.values()):
            registration = replace(spaces, policy_map=PolicyMap(table, [], random))
            assignments.append(PolicyAssignment(registration, policy, weights, seats, seat))
    return assignments


def _build_either(ours: Maker, theirs: Maker, agent: AgentTemplate, spec: AgentSpec) -> Policy:
    if spec.name.startswith(_THEIRS):
        spaces = Spaces(spec.observation_space, spec.action_space)
        return theirs(member_spec(replace(agent, seed=spec.seed), spaces, spec.name))
    return ours(spec)
