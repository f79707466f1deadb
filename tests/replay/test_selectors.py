from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.data.samples import split_samples
from asyncrl.replay.sum_tree import SumTree
from tests.replay.histories import Histories, places

DRAWS = 100_000


def filled(selector, **spec):
    history = Histories()
    history.fill(buffer := history.buffer(70, length=3, selector=selector, **spec))
    return history, buffer


def assert_drawn_by(buffer, weights):
    """Each count must be within five standard deviations of what its weight predicts."""
    counts = Counter(places(buffer.sample(DRAWS).action[0]))
    assert counts.keys() == weights.keys()
    for place, weight in weights.items():
        expected = DRAWS * weight / sum(weights.values())
        assert abs(counts[place] - expected) < 5 * expected**0.5


@pytest.mark.parametrize("selector", ["uniform", "prioritized"])
def test_without_priorities_every_item_is_as_likely(selector):
    history, buffer = filled(selector)
    assert_drawn_by(buffer, dict.fromkeys(history.starts(70, 3), 1))


def test_fifo_gives_each_item_once_and_the_oldest_first():
    history, drawn = Histories(), []
    buffer = history.buffer(1000, length=3, selector="fifo")
    for _ in range(40):
        history.fill(buffer, rounds=1)
        waiting = sorted(history.starts(1000, 3) - set(drawn), key=history.order.index)
        assert buffer.available == len(waiting)
        count = min(5, len(waiting))
        drawn += places(buffer.sample(count).action[0])
        assert drawn[-count:] == waiting[:count]


def test_chances_follow_priorities_and_weights_undo_them():
    history, buffer = filled("prioritized", alpha=0.5)
    batch = buffer.sample(5000)
    buffer.prioritize(batch.keys, 1.0 + batch.action[0] % 10)
    chances = {(s, n): (1 + n % 10) ** 0.5 for s, n in history.starts(70, 3)}
    assert_drawn_by(buffer, chances)
    for part in split_samples(buffer.sample(64, beta=0.8), 8, 0):
        weights = np.array([chances[place] for place in places(part.action[0])]) ** -0.8
        assert part.weight == pytest.approx(weights / weights.max())


def test_a_new_item_has_the_highest_priority_and_a_priority_for_an_evicted_one_is_ignored():
    history, buffer = filled("prioritized", alpha=1.0)
    old, before = buffer.sample(5000).keys, history.starts(70, 3)
    buffer.prioritize(old[:1], np.array([-4.0]))
    buffer.prioritize(old, np.ones(len(old)))
    buffer.prioritize(old[:2], np.array([np.nan, np.inf]))
    history.fill(buffer, rounds=4)
    evicted = old[old < buffer.storage.ids.start]
    buffer.prioritize(evicted, np.full(len(evicted), 1000.0))
    assert len(evicted)
    assert_drawn_by(buffer, {place: 1 if place in before else 4 for place in history.starts(70, 3)})


@given(st.integers(1, 5000), st.integers(0, 99))
def test_the_sum_tree_finds_what_a_running_sum_does_and_never_a_zero(size, seed):
    rng, tree, weights = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    for scale in (0, 1, 0, 1):
        indices = rng.permutation(size)[: 1 + size // 3]
        weights[indices] = scale * 10 ** rng.uniform(-6, 6, len(indices))
        tree.set(indices, weights[indices])
    shares = rng.random(50)
    assert (tree.find(shares) == weights.cumsum().searchsorted(shares * weights.sum())).all()
    assert weights[tree.find(np.array([0.0, 1.0]))].all()
