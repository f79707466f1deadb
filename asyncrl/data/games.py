"""The sides of a game of many agents, and who has won it.

A side is one player. It is one agent, or in a structured env, all the sub-steps of one.
"""

from typing import Any

import numpy as np

from asyncrl.data.joint import agent_returns, split_spaces
from asyncrl.data.rows import Unrolls
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array

OPPONENT, OWN = "asyncrl/opponent", "asyncrl/own"
"""Among the extras of joint rows, in self-play: the number of the episode's opponent, and for each
agent whether the policy that learns plays it."""
CURRENT = 0
"""The number of the opponent that is the policy itself. Past versions count up, and others down."""
WIN, DRAW, LOSS = 1.0, 0.5, 0.0


def sides_of(spaces: Spaces) -> Array:
    """Return the number of each agent's side, counting from 0 in the env's order."""
    players = [agent[-1] if isinstance(agent, tuple) else agent for agent in split_spaces(spaces)]
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(player, len(numbers)) for player in players])


def learning_sides(spaces: Spaces) -> list[int]:
    """Return the sides on which some agent has a policy that learns."""
    policy_map = spaces.policy_map
    assert policy_map is not None
    learns = [policy_map.learns(policy) for policy in policy_map.table.values()]
    return [int(side) for side in np.unique(sides_of(spaces)[learns])]


def judge(returns: Array, sides: Array, side: int) -> tuple[float, float]:
    """Return what a side earned in an episode, and its score against the best of the others.

    `returns` are the agents', with NaN for one that took no part.
    """
    totals = np.bincount(sides, np.nan_to_num(returns))
    best_other = np.delete(totals, side).max()
    own = float(totals[side])
    if own == best_other:
        return own, DRAW
    return own, WIN if own > best_other else LOSS


def finished_games(joint: Unrolls, sides: Array) -> list[tuple[int, float]]:
    """Return the opponent and the score of each game that ends, but for those against itself."""
    if OPPONENT not in joint.extras:
        return []
    opponents = joint.extras[OPPONENT]
    returns = agent_returns(joint.observation)
    games = []
    for t, env in np.argwhere(joint.is_last[1:] & joint.stepped & (opponents != CURRENT)):
        side = sides[joint.extras[OWN][t, env].argmax()]
        _, score = judge(returns[t + 1, env], sides, side)
        games.append((int(opponents[t, env]), score))
    return games
