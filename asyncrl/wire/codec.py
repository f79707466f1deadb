"""msgpack for nested data, arrays and declared message classes.

What msgpack lacks travels as a list whose first item is an empty extension value naming the
kind. Unlike data packed inside an extension, an array is then copied once, and msgpack's own
nesting limit covers the whole value. Decoding runs no code but a declared class's `__init__`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar, dataclass_transform

import msgpack
import numpy as np

T = TypeVar("T")

_KINDS = {code: msgpack.ExtType(code, b"") for code in range(1, 7)}
_ARRAY, _SCALAR, _TUPLE, _INTEGER, _MESSAGE, _OBJECTS = _KINDS.values()
_TEXT = "surrogatepass"  # So that every string arrives as it left.
_NUMERIC_KINDS = "biufc"
_SMALL = 1 << 12
_classes: dict[str, type] = {}


class WireError(ValueError):
    """A value can't be encoded, or bytes are not a valid encoding."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def message(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that can cross a link. Both ends must have imported it."""
    known = _classes.get(cls.__name__, cls)
    if known.__module__ != cls.__module__:
        raise TypeError(f"{known.__module__} already has a message named {cls.__name__}")
    _classes[cls.__name__] = dataclasses.dataclass(frozen=True)(cls)
    return cls


def encode(value: Any) -> bytes:
    """Encode None, numbers, text, bytes, arrays, messages, and containers of them."""
    try:
        return msgpack.packb(value, default=_lower, strict_types=True, unicode_errors=_TEXT)
    except (ValueError, OverflowError, RecursionError) as error:
        raise WireError(f"can't encode this value: {error}") from error


def decode(data: bytes) -> Any:
    """Decode what `encode` made. Numeric arrays come back read-only."""
    try:
        return msgpack.unpackb(
            data, list_hook=_lift, ext_hook=_kind, strict_map_key=False, unicode_errors=_TEXT
        )
    except Exception as error:  # Damaged bytes can fail in any way, inside msgpack or NumPy.
        raise WireError(f"not a valid message: {error!r}") from error


def _lower(value: Any) -> Any:
    """Turn a value that msgpack lacks into one that it has, usually a tagged list."""
    if isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC_KINDS:
        return [_ARRAY, value.dtype.str, _bytes(value), *value.shape]
    if _classes.get(name := type(value).__name__) is type(value):
        return [_MESSAGE, name, vars(value)]
    if isinstance(value, np.generic) and value.dtype.kind in _NUMERIC_KINDS:
        return [_SCALAR, value.dtype.str, value.tobytes()]
    if isinstance(value, tuple):
        return [_TUPLE, *value]
    if type(value) is int:  # Beyond 64 bits, as in a random generator's state.
        return [_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True)]
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        return [_OBJECTS, value.ravel().tolist(), *value.shape]
    if isinstance(value, np.str_):
        return str(value)
    raise ValueError(f"{type(value).__name__} is not plain data, an array or a message")


def _bytes(array: np.ndarray[Any, Any]) -> bytes | memoryview:
    """Return an array's data for msgpack.

    A small array is sooner copied than viewed.
    """
    return array.tobytes() if array.nbytes < _SMALL else array.ravel().view(np.uint8).data


def _kind(code: int, data: bytes) -> msgpack.ExtType:
    if data or code not in _KINDS:
        raise ValueError(f"unknown extension {code}")
    return _KINDS[code]


def _lift(items: list[Any]) -> Any:
    """Undo `_lower` for a decoded list, if it is tagged."""
    if not items or type(items[0]) is not msgpack.ExtType:
        return items
    kind = items[0]
    if kind is _ARRAY or kind is _SCALAR:
        if (dtype := np.dtype(items[1])).kind not in _NUMERIC_KINDS:
            raise ValueError(f"dtype {dtype} is not numeric")
        array = np.frombuffer(items[2], dtype).reshape(items[3:])
        return array if kind is _ARRAY else array[()]
    if kind is _MESSAGE:
        _, name, fields = items
        return _classes[name](**fields)
    if kind is _TUPLE:
        return tuple(items[1:])
    if kind is _INTEGER:
        return int.from_bytes(items[1], signed=True)
    return np.fromiter(items[1], object, len(items[1])).reshape(items[2:])
