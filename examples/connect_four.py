"""Scripted opponents for PettingZoo's connect four, which search a few moves ahead.

asyncrl evaluate runs/connect-four --against examples/connect_four.py:Depth4 --episodes 200
"""

import numpy as np

from asyncrl.data import Decision

ROWS, COLUMNS = 6, 7
# A board is a number with a bit for each cell: seven for each column, from the bottom up.
CELLS = 1 << (7 * np.arange(COLUMNS) + np.arange(ROWS)[::-1, None])
BOTTOMS = CELLS[-1].tolist()
TOPS = CELLS[0].tolist()


def has_four(pieces: int) -> bool:
    for direction in (1, 6, 7, 8):
        pairs = pieces & (pieces >> direction)
        if pairs & (pairs >> 2 * direction):
            return True
    return False


def value_moves(own: int, taken: int, depth: int) -> dict[int, int]:
    """Return each open column's value to the player to move: over 0 for a win, more if sooner."""
    values = {}
    for column in range(COLUMNS):
        if taken & TOPS[column]:
            continue
        after = taken | (taken + BOTTOMS[column])
        if has_four(own | (after ^ taken)):
            values[column] = depth
        elif depth > 1:
            values[column] = -max(value_moves(taken ^ own, after, depth - 1).values(), default=0)
        else:
            values[column] = 0
    return values


class Depth2:
    """Wins if it can, and avoids losing at the next move. It chooses among equals at random."""

    depth = 2

    def __init__(self, spec):
        self.rng = np.random.default_rng(spec.seed)

    def act(self, rows, state, explore):
        return Decision([self.choose(board) for board in rows.observation["observation"]])

    def choose(self, board: np.ndarray) -> int:
        own, theirs = (int((board[..., player] * CELLS).sum()) for player in (0, 1))
        values = value_moves(own, own | theirs, self.depth)
        best = [column for column, value in values.items() if value == max(values.values())]
        return int(self.rng.choice(best)) if best else 0


class Depth4(Depth2):
    """The same, over two moves of each player."""

    depth = 4
