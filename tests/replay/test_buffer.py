import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.data.samples import split_samples
from asyncrl.replay import Buffer, ReplaySpec
from asyncrl.wire import encode
from tests.replay.histories import Histories, places

histories = st.builds(
    Histories, st.integers(0, 999), st.integers(1, 3), st.integers(1, 4), st.booleans()
)
capacities = st.integers(60, 400)


@given(histories, capacities, st.integers(1, 5))
def test_transitions_are_what_a_plain_loop_makes(history, capacity, n_step):
    buffer = history.buffer(capacity, n_step=n_step, gamma=0.9, selector="fifo")
    history.fill(buffer)
    batch = buffer.sample(buffer.available)
    starts = history.starts(capacity, n_step + 1)
    stepped = [(s, n) for s, n in starts if not history.rows[s][n + 1]["is_first"]]
    assert sorted(places(batch.action)) == sorted(stepped)
    for i, (stream, n) in enumerate(places(batch.action)):
        rows, reward, steps = history.rows[stream], 0, 0
        while steps < n_step and not rows[n + steps + 1]["is_first"]:
            reward, steps = reward + 0.9**steps * rows[n + steps + 1]["reward"], steps + 1
        assert batch.streams[i] == stream and batch.extras["twice"][i] == 2 * batch.action[i]
        assert batch.reward[i] == pytest.approx(reward)
        assert batch.discount[i] == pytest.approx(0.9**steps * (not rows[n + steps]["is_terminal"]))
        assert batch.observation[i].tolist() == rows[n]["observation"]
        assert batch.next_observation[i].tolist() == rows[n + steps]["observation"]


def check_sequences(batch, history, rows):
    assert batch.action.shape == (rows, len(batch.keys)) and list(batch.extras) == ["twice"]
    assert (batch.state["memory"] == -batch.action[0]).all()
    for i, (stream, n) in enumerate(places(batch.action[0])):
        assert batch.streams[i] == stream
        for t, row in enumerate(history.rows[stream][n : n + rows]):
            assert {name: getattr(batch, name)[t, i].tolist() for name in row} == row


@given(histories, capacities, st.integers(1, 6), st.integers(0, 2))
def test_sequences_follow_one_stream_across_its_episodes(history, capacity, length, context):
    buffer = history.buffer(capacity, length=length, context=context, selector="fifo")
    history.fill(buffer)
    check_sequences(buffer.report_batch(5, 3), history, context + 3)
    batch = buffer.sample(buffer.available)
    assert sorted(places(batch.action[0])) == sorted(history.starts(capacity, context + length))
    for part in split_samples(batch, 7, env_steps=5):
        check_sequences(part, history, context + length)
        assert (part.context, part.env_steps) == (context, 5)


def test_a_report_batch_finds_nothing_longer_than_there_is_and_changes_no_later_sample():
    history = Histories()
    reported, other = (history.buffer(100, length=2) for _ in range(2))
    assert reported.report_batch(4, 2) is None
    history.fill(reported, other)
    assert reported.report_batch(4, 101) is None and reported.report_batch(4, 2)
    assert encode(reported.sample(9)) == encode(other.sample(9))


def test_a_frame_is_stored_once():
    history = Histories(frames=4)
    history.fill(buffer := history.buffer(100))
    assert buffer.storage.columns["observation"].shape == (100, 2)


def test_what_is_not_a_stack_of_frames_is_refused():
    with pytest.raises(asyncrl.UsageError, match="no array in"):
        Buffer(ReplaySpec(spaces.Box(0, 1, (8, 8, 4)), 100, frames=4))
    history = Histories(frames=3, ends=0)
    unrolls = history.unrolls()
    unrolls.observation[2, 0, 0] += 1
    with pytest.raises(asyncrl.UsageError, match="not stacks"):
        history.buffer(100).add(unrolls)


def test_a_capacity_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(asyncrl.UsageError, match=r"28,224 bytes needs 28,272\.0 GB"):
        Buffer(ReplaySpec(spaces.Box(0, 255, (4, 84, 84), np.uint8), 10**9))


def test_extras_that_change_are_refused():
    history = Histories()
    history.fill(buffer := history.buffer(100))
    unrolls = history.unrolls()
    unrolls.extras["twice"] = unrolls.extras["twice"] * 1.5
    with pytest.raises(asyncrl.UsageError, match="extras is"):
        buffer.add(unrolls)
