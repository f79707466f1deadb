import contextlib
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from asyncrl.wire import WireError, decode, encode, message
from asyncrl.wire.frames import FrameReader, frame

DTYPES = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes()
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
KEYS = st.text(max_size=3) | st.integers(-5, 5)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | ARRAYS
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@message
class Parcel:
    contents: object


def fingerprint(value):
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: fingerprint(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [fingerprint(part) for part in value]
    return type(value), repr(value)


@given(VALUES)
def test_values_come_back_with_their_types(value):
    assert fingerprint(decode(encode(Parcel(value))).contents) == fingerprint(value)


@pytest.mark.parametrize(
    "value",
    [
        np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1),
        np.arange(10.0)[::-3],
        np.broadcast_to(np.float32(2), (2, 3)),
        np.float16(1.5),
        np.True_,
        np.random.default_rng(0).bit_generator.state,
        {(1, 2): "a tuple for a key"},
    ],
)
def test_awkward_values_come_back(value):
    assert fingerprint(decode(encode(value))) == fingerprint(value)


@pytest.mark.parametrize("value", [object(), np.array([object()]), {1, 2}, lambda: 0])
def test_what_would_need_pickle_is_refused(value):
    with pytest.raises(WireError, match="not plain data"):
        encode([value])


def test_endless_nesting_is_refused_both_ways():
    loop = []
    loop.append(loop)
    with pytest.raises(WireError):
        encode(loop)
    with pytest.raises(WireError):
        decode(b"\x91" * 100_000 + b"\x00")


def test_an_array_of_objects_is_never_built():
    with pytest.raises(WireError, match="not numeric"):
        decode(msgpack.packb([msgpack.ExtType(1, b""), "|O", bytes(8), 1]))


@given(VALUES, st.data())
def test_damaged_bytes_raise_only_wire_errors(value, data):
    whole = bytearray(encode(value))
    with pytest.raises(WireError):
        decode(bytes(whole[:-1]))
    whole[data.draw(st.integers(0, len(whole) - 1))] ^= data.draw(st.integers(1, 255))
    with suppress(WireError):
        decode(bytes(whole))


@given(st.lists(st.binary(max_size=40)), st.integers(1, 20))
def test_frames_survive_any_chopping(payloads, size):
    stream, reader = b"".join(frame(7, payload) for payload in payloads), FrameReader()
    read = [f for at in range(0, len(stream), size) for f in reader.feed(stream[at : at + size])]
    assert read == [(7, payload) for payload in payloads]


def test_an_oversized_frame_is_refused_from_its_header():
    with pytest.raises(WireError, match="over the limit of 10"):
        list(FrameReader(limit=10).feed(frame(0, bytes(11))[:5]))


@given(
    st.sampled_from(["<f4", ">i2", "|b1", "O", "V8", "U2", "M8[s]", "f4,f4", "(2,)f4", 7, None])
    | st.text(max_size=4),
    st.binary(max_size=16) | st.integers(0, 9),
    st.lists(st.integers(-2, 4) | st.sampled_from([1 << 40, 1 << 62, 0.5, None, "2"]), max_size=3),
)
def test_an_array_holds_only_the_numbers_that_were_sent(dtype, data, shape):
    with contextlib.suppress(WireError):
        array = decode(msgpack.packb([msgpack.ExtType(1, b""), dtype, data, *shape]))
        assert array.dtype.kind in "biufc" and array.tobytes() == data
