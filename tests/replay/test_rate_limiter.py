import random

from hypothesis import given
from hypothesis import strategies as st

from asyncrl.replay.rate_limiter import RateLimiter


@given(
    ratio=st.sampled_from([0.01, 0.5, 1, 7.3, 512]),
    rows=st.integers(1, 200),
    warmup=st.integers(0, 50),
    ahead=st.integers(1, 4),
    unroll=st.integers(1, 30),
    seed=st.integers(0, 99),
)
def test_one_side_can_always_go_on_and_the_ratio_holds(ratio, rows, warmup, ahead, unroll, seed):
    limiter, rng, trained = (
        RateLimiter(ratio=ratio, batch_rows=rows, warmup=warmup, ahead=ahead),
        random.Random(seed),
        0,
    )
    for _ in range(300):
        moves = {
            "step": limiter.envs_may_step(),
            "sample": limiter.batches_due,
            "train": limiter.batches_held,
            "restart": limiter.batches_held,
        }
        match rng.choice([move for move, possible in moves.items() if possible]):
            case "step":
                limiter.add_steps(rng.randint(0, unroll))
            case "sample":
                limiter.hand_out(rng.randint(1, int(limiter.batches_due)))
            case "train":
                limiter.note_trained(trained := trained + rows)
            case "restart":
                state, limiter = (
                    limiter.save(),
                    RateLimiter(ratio=ratio, batch_rows=rows, warmup=warmup, ahead=ahead),
                )
                limiter.load(state)
                limiter.note_new_learner(trained)
        owed = ratio * max(limiter.steps - warmup, 0) - trained
        assert -1e-6 <= owed < ahead * rows + ratio * unroll + 1e-6


def test_a_ratio_that_follows_free_running_begins_even():
    free = RateLimiter(ratio=-1, batch_rows=10, warmup=5, ahead=1)
    assert not free.batches_due
    free.add_steps(100)
    assert free.envs_may_step() and free.batches_due > 1e9
    held = RateLimiter(ratio=2, batch_rows=10, warmup=5, ahead=1)
    held.load(free.save())
    held.note_new_learner(trained=7000)
    held.add_steps(5)
    assert held.batches_due == 1 and not held.envs_may_step()
