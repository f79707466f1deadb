import random

import numpy as np
import pytest

from asyncrl.data.rows import Unrolls
from asyncrl.replay.queue import UnrollQueue
from asyncrl.replay.source import Feedback

SIZE = 4


def unrolls(streams, versions):
    rows = np.zeros((2, len(streams)), bool)
    return Unrolls(np.array(streams), (), *[rows] * 5, rows[:1], {}, np.array([versions]))


@pytest.mark.parametrize("max_lag", [0, 1, 2])
@pytest.mark.parametrize("seed", range(10))
def test_in_any_order_of_events_work_is_bounded_and_never_stalls(seed, max_lag):
    rng, queue = random.Random(seed), UnrollQueue(envs=SIZE, unroll=1, max_lag=max_lag)
    acting, away, made, learned, version, learning = {}, set(range(SIZE)), [], [], -1, True
    for _ in range(1000):
        events = ["finish"] * 6 * bool(acting) + ["die"] * bool(acting)
        events += ["learn"] * learning + ["return"] * bool(away)
        assert events, "nothing can happen any more"
        match rng.choice(events):
            case "finish":
                done = rng.sample(sorted(acting), rng.randint(1, len(acting)))
                queue.add(unrolls(done, [acting.pop(stream) for stream in done]), None)
                queue.ask(done)
                made += done
            case "die":
                away.add(stream := rng.choice(sorted(acting)))
                del acting[stream]
                queue.forget([stream])
            case "return":
                queue.ask([away.pop()])
            case "learn":
                version, learning = version + 1, False
                queue.feedback(Feedback(version, 0, 0, [], is_new_learner=False))
        streams, oldest = queue.grant()
        assert not set(streams) & (acting.keys() | away)
        acting |= dict.fromkeys(streams, oldest)
        for item in queue.next_batches():
            batch = item.batch
            assert not learning
            learning, learned = True, learned + batch.streams.tolist()
            if max_lag == 0:
                assert (batch.version == version).all() and not acting
                assert len(set(batch.streams)) == len(batch.streams)
            else:
                assert len(batch.streams) == SIZE
        assert len(made) - len(learned) + len(acting) <= (1 + max_lag) * SIZE
    assert learned == made[: len(learned)] and version > 20
