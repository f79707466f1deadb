"""Trace a call on the CPU, as a program of the engine's kernels."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from asyncrl.engine.runner import Engine, observing_launches
from asyncrl.tracing.guards import Guards
from asyncrl.tracing.lowering import RULES
from asyncrl.tracing.operations import OperationWatcher, tensors_in
from asyncrl.tracing.program import Program, Unsupported

MOST_BYTES = 1 << 25
"""A trace keeps all the memory that its call used. One that needs more would gain little."""


def trace_on_cpu(
    engine: Engine, call: Callable[[], Tensor], guards: Guards
) -> tuple[Callable[[], None] | None, Tensor, int]:
    """Make `call`. Return what makes it again, if anything can; its result; and the bytes kept."""
    program = Program(engine.library)
    recorder = _Recorder(guards, program)
    with observing_launches(program.note_launch), recorder.watching():
        result = call()
    return None if guards.obstacle else program.run, result, recorder.bytes


class _Recorder(OperationWatcher):
    """Adds each operation to a program. Even now, it is made just as the program will make it."""

    def __init__(self, guards: Guards, program: Program) -> None:
        super().__init__(guards)
        self._program = program
        self.bytes = 0

    def run(self, operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        inputs = list(tensors_in([*arguments, *keywords.values()]))
        if not all(x.is_cpu for x in inputs):
            self.guards.refuse("it has a tensor that is on another device")
            return operation(*arguments, **keywords)
        for tensor in inputs:
            self._program.keep(tensor)
        name = operation.overloadpacket.__name__
        if operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
            return self._change_in_place(operation, name, arguments, keywords)

        result = operation(*arguments, **keywords)
        new_bytes = sum(map(self._program.keep, tensors_in(result)))
        self.bytes += new_bytes
        if self.bytes > MOST_BYTES:
            self.guards.refuse("it is large enough not to need it")
        elif name == "lift_fresh":  # A tensor made from Python's numbers, which may yet be changed.
            self._add("clone", torch.ops.aten.clone.default, result, (result.clone(),), {})
        elif new_bytes and "empty" not in name:  # Otherwise it is a view, or has no values.
            self._add(name, operation, result, arguments, keywords)
        return result

    def _change_in_place(
        self, operation: Any, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if name.endswith("_") and self._lower(name[:-1], arguments[0], arguments, keywords):
            return arguments[0]
        result = operation(*arguments, **keywords)
        is_new = sum(map(self._program.keep, tensors_in(result))) > 0
        self._add_call_of_torch(operation, result if is_new else (), arguments, keywords)
        return result

    def _add(
        self,
        name: str,
        operation: Any,
        result: Any,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        if not self._lower(name, result, arguments, keywords):
            self._add_call_of_torch(operation, result, arguments, keywords)

    def _lower(
        self, name: str, result: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> bool:
        """Have kernels write `result`, and say whether they could."""
        if name in RULES:
            with suppress(Unsupported):
                RULES[name](self._program, result, *arguments, **keywords)
                return True
        return False

    def _add_call_of_torch(
        self, operation: Any, result: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        detached = {name: _detach(value) for name, value in keywords.items()}
        call = partial(operation, *map(_detach, arguments), **detached)
        self._program.add_step(partial(_call_into, call, _detach(list(tensors_in(result)))))


def _detach(value: Any) -> Any:
    """Return views of the same memory, whose shapes nothing will change."""
    if isinstance(value, list):
        return list(map(_detach, value))
    return value.detach() if isinstance(value, Tensor) else value


def _call_into(call: Callable[[], Any], outputs: list[Tensor]) -> None:
    for output, value in zip(outputs, tensors_in(call()), strict=False):
        output.copy_(value)
