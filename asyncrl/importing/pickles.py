"""Read what a pickle describes, as inert data, without unpickling it.

`pickletools.genops` only lists a pickle's opcodes. Where those say to import a name or to call it,
a `Name` or a `Call` records that they said so. Nothing that a file names is ever imported or
called. A malformed pickle raises one of `MALFORMED`.
"""

import pickletools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncrl.data.trees import Array

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
"""What comes of taking a value from a file for something that it is not."""

_MAX_OPCODES = 1 << 20
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class Name:
    """A class or a function that a pickle names."""

    module: str
    name: str


@dataclass(eq=False, repr=False)
class Call:
    """A call that a pickle asks for, with the state and the items that it gives the result."""

    function: Any
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[str | int, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The function's name, without its module."""
        return self.function.name if isinstance(self.function, Name) else ""


def describe(pickled: bytes) -> Any:
    """Return the plain data in a pickle, with a `Name` or a `Call` in place of all else."""
    reader = _OpcodeReader()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(pickled)):
        if count > _MAX_OPCODES:
            raise ValueError(f"a pickle has over {_MAX_OPCODES:,} opcodes")
        reader.read(opcode.name, argument)
    return reader.stack.pop()


def items_of(value: Any) -> dict[Any, Any]:
    """Return the items of a described dict or `OrderedDict`."""
    if isinstance(value, Call):
        return value.items
    if not isinstance(value, dict):
        raise TypeError("a dict was expected")
    return value


def as_array(value: Any) -> Array:
    """Return a described number, NumPy scalar or array of numbers, as an array."""
    match value:
        case int() | float():
            return np.array(value, np.float64)
        case Call(name="scalar", arguments=(dtype, data)):
            return _from_bytes(data, dtype).reshape(())
        case Call(name="_frombuffer", arguments=(data, dtype, tuple(shape), "C" | "F" as order)):
            return _from_bytes(data, dtype).reshape(shape, order=order)
        case Call(name="_reconstruct", state=(_, tuple(shape), dtype, bool(is_fortran), data)):
            return _from_bytes(data, dtype).reshape(shape, order="F" if is_fortran else "C")
    raise TypeError("an array of numbers was expected")


def _from_bytes(data: Any, dtype: Any) -> Array:
    match dtype:
        case Call(name="dtype", arguments=(str(code), *_), state=(_, "<" | ">" | "|" as order, *_)):
            if re.fullmatch("[biuf][1248]", code):
                return np.frombuffer(data, np.dtype(order + code))
    raise TypeError("an array holds something other than numbers")


class _OpcodeReader:
    """The stack and the memo that a pickle's opcodes refer to."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def read(self, opcode: str, argument: Any) -> None:
        """Take in one opcode."""
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "POP":
                stack.pop()
            case "POP_MARK" | "ADDITEMS":  # No set's members are needed.
                self._pop_to_mark()
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "APPEND" | "APPENDS":
                values = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                if isinstance(stack[-1], list):
                    stack[-1].extend(values)
            case "SETITEM" | "SETITEMS":
                values = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                for key, value in zip(values[::2], values[1::2], strict=True):
                    # Hashing a nested tuple could take for ever, or overflow the stack.
                    if isinstance(key, str | int):
                        items_of(stack[-1])[key] = value
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _:
                stack.append(self._make_value(opcode, argument))

    def _make_value(self, opcode: str, argument: Any) -> Any:
        if opcode in _LITERALS:
            return argument
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        match opcode:
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "TUPLE" | "FROZENSET":
                return self._pop_to_mark()
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return self._pop(int(opcode[-1]))
            case "GLOBAL":
                return Name(*argument.split(" "))
            case "STACK_GLOBAL":
                module, name = self._pop(2)
                if not (isinstance(module, str) and isinstance(name, str)):
                    raise TypeError("a name in a pickle is not text")
                return Name(module, name)
            case "REDUCE" | "NEWOBJ":
                return Call(*self._pop(2))
            case "BINPERSID":
                return Call(Name("pickle", "persistent_load"), self._pop(1))
        raise ValueError(f"a pickle has the unexpected opcode {opcode}")

    def _pop(self, count: int) -> tuple[Any, ...]:
        return tuple(reversed([self.stack.pop() for _ in range(count)]))

    def _pop_to_mark(self) -> tuple[Any, ...]:
        return self._pop(len(self.stack) - self._marks.pop())
