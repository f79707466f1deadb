"""Whatever a client sends is either a clean value, or an error that costs only that request."""

import math
import socket

import msgpack
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl import UsageError
from asyncrl.data.plain_spaces import read_spaces, write_space
from asyncrl.data.spaces import Spaces, are_possible, leaves
from asyncrl.data.trees import follow
from asyncrl.deploy.connection import Connection, Garbled, make_packer
from asyncrl.deploy.conversation import Conversation, OtherSpaces
from asyncrl.deploy.requests import RequestParser
from asyncrl.deploy.spec import SessionSpec
from asyncrl.deploy.streams import StreamPool
from asyncrl.envs.watch import WatchSpec

OBSERVED = spaces.Dict(
    at=spaces.Box(-np.inf, np.inf, (2,)),
    parts=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
    pixel=spaces.Box(0, 255, (1,), np.uint8),
)
OWN = Spaces(OBSERVED, spaces.Box(-1, 1, (1,)))
GOOD = {"at": [0.5, 2], "parts": [1, [0, 1]], "pixel": b"\7"}

WORDS = st.sampled_from(
    """observation reward terminated truncated info action resumed agents spaces real_time at parts
    pixel type shape low high dtype n nvec start Box Discrete MultiDiscrete MultiBinary Dict Tuple
    uint8 bool""".split()  # noqa: SIM905
)
ATOMS = st.one_of(
    *(st.none(), st.booleans(), st.integers(-3, 3), st.integers(-(1 << 63), (1 << 64) - 1)),
    *(st.floats(), st.binary(max_size=8), WORDS, st.just(msgpack.ExtType(1, b""))),
    st.just(msgpack.Timestamp(0)),
)
JUNK = st.recursive(
    ATOMS,
    lambda x: st.lists(x, max_size=3) | st.dictionaries(WORDS | ATOMS, x, max_size=3),
    max_leaves=6,
)


def nearly(good):
    """Make `good`, or a copy with one of its values replaced by junk, or with junk added."""
    change = st.dictionaries(st.sampled_from(list(good)) | WORDS, JUNK, max_size=1)
    return change.map(lambda changed: good | changed)


REQUESTS = nearly(GOOD).flatmap(
    lambda seen: nearly({"observation": seen, "reward": 1, "action": [0], "terminated": False})
)
FORMS = st.one_of(
    nearly({"type": "Box", "shape": [2], "low": -1, "high": [1, 2], "dtype": "int8"}),
    nearly({"type": "Discrete", "n": 3, "start": 1}),
    nearly({"type": "MultiDiscrete", "nvec": [2, 3], "start": 0}),
    nearly({"type": "MultiBinary", "n": 2}),
    nearly({"type": "Tuple", "spaces": [{"type": "Discrete", "n": 2}]}),
    nearly({"type": "Dict", "spaces": {"a": {"type": "Discrete", "n": 2}}}),
)
MESSAGES = st.one_of(
    REQUESTS,
    REQUESTS,
    st.builds(dict, agents=st.dictionaries(st.integers(0, 4) | ATOMS, REQUESTS, max_size=3)),
    st.builds(dict, spaces=st.builds(dict, observation=FORMS, action=FORMS)),
    JUNK,
)


class Inspector:
    """A responder that fails on any value that a learner must not get."""

    def request(self, stream, observation, on_action):
        for path, leaf in leaves(OBSERVED):
            column = follow(observation.value, path)
            assert column.shape == (1, *leaf.shape) and column.dtype == leaf.dtype
            assert np.isfinite(column).all() and are_possible(column, leaf).all()
            assert column[0] in leaf
        assert math.isfinite(observation.reward)
        assert stream.taken is None or stream.taken[0] in OWN.action
        on_action(np.ones(1, np.float32), {}, 0)

    def release(self, stream):
        pass


@settings(max_examples=300)
@given(st.lists(MESSAGES, min_size=1, max_size=4))
def test_each_message_gets_one_reply_and_only_clean_values_go_further(messages):
    spec = SessionSpec(bare=OWN, spaces=OWN, wrappers=[], watch=WatchSpec(), learns=True)
    pool = StreamPool(spec, Inspector(), capacity=4, on_fault=pytest.fail)
    replies = []
    conversation = Conversation(
        0, pool, RequestParser(OWN), reply=replies.append, guard=lambda work, *rest: work(*rest)
    )
    for count, message in enumerate(messages, 1):
        try:
            conversation.take(message)
        except OtherSpaces:
            break
        assert len(replies) == count
        make_packer().pack(replies[-1])
    conversation.close()
    assert pool.free == 4


@given(st.lists(st.binary(max_size=12) | MESSAGES.map(msgpack.packb), max_size=5))
def test_any_bytes_are_messages_or_garbled(pieces):
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises((Garbled, EOFError)):
        theirs.sendall(b"".join(pieces))
        theirs.close()
        connection = Connection(ours, make_packer())
        while True:
            connection.receive()


@settings(max_examples=300)
@given(FORMS | JUNK)
def test_a_form_is_refused_or_else_survives_being_written_and_stored(form):
    try:
        read = read_spaces({"observation": form, "action": form})
    except UsageError:
        return
    assert read_spaces({"observation": write_space(read.observation), "action": form}) == read
    assert Spaces.restore(read.describe()) == read


def test_the_short_forms_mean_what_the_manual_says():
    def read(form):
        return read_spaces({"observation": form, "action": form}).action

    assert read({"type": "box", "shape": [2.0]}) == spaces.Box(-np.inf, np.inf, (2,))
    assert read({"type": "Box", "low": 0, "high": [1, 2]}) == spaces.Box(0, np.float32([1, 2]))
    assert read({"type": "Box", "shape": [3], "dtype": "uint8"}) == spaces.Box(
        0, 255, (3,), np.uint8
    )
    assert read(write_space(OBSERVED)) == OBSERVED
    for form in ({"type": "Box", "shape": [1 << 30] * 3}, {"type": "Discrete", "n": 1 << 30}):
        with pytest.raises(UsageError, match="at most"):
            read(form)
