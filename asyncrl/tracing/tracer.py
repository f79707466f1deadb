"""Call a function from a trace wherever that gives the same result, and otherwise as it is."""

import dataclasses
import logging
import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.tracing.guards import Guards

_log = logging.getLogger("asyncrl")
_MOST_TRACES = 64
_MOST_BYTES = 1 << 26
# Tracing costs about what eight runs of a trace save. After its first tries, it must earn more.
_FIRST_TRIES = 16
_EARNED_BY_A_RUN = 1 / 8
_EARNED_BY_A_CALL = 1 / 500

Outputs = dict[str, Any]
Backend = Callable[[Callable[[], Tensor], Guards], tuple[Callable[[], None] | None, Tensor, int]]


class Tracer:
    """Keeps a trace for each kind of call that it has met.

    Calls are of one kind if their tensors have the same shapes, and their other values are equal.
    Arguments may be nested in dataclasses, dicts and tuples. A trace is used only while its
    `Guards` hold, which are given `modules` and `is_library`.
    """

    def __init__(
        self,
        backend: Backend,
        modules: Sequence[nn.Module] = (),
        is_library: Callable[[str], bool] = lambda module: False,
    ) -> None:
        self._backend = backend
        self._make_guards = partial(Guards, modules, is_library)
        self._traces: OrderedDict[Hashable, _Trace] = OrderedDict()
        self._tries: float = _FIRST_TRIES
        self.runs = 0
        """How many calls have been run from a trace."""
        self.obstacle: str | None = None
        """Why the last call that could not be traced could not."""
        self._refusals = 0

    def call(self, function: Callable[..., Outputs], *arguments: Any) -> Outputs:
        """Return `function(*arguments)`, which is a dict of tensors and of constants.

        From a trace, each tensor comes as float32; and on the CPU, as an array.
        """
        tensors: list[Tensor] = []
        kind = function, _describe(arguments, tensors)
        trace = self._traces.pop(kind, None)
        if trace and trace.guards.hold():
            self._traces[kind] = trace
            self._tries = min(self._tries + _EARNED_BY_A_RUN, _MOST_TRACES)
            self.runs += 1
            return trace.run(tensors)
        # A profiler or a debugger is to see the function's own code.
        if self._tries < 1 or sys.getprofile() or sys.gettrace():
            self._tries += _EARNED_BY_A_CALL
            return function(*arguments)

        self._tries -= 1
        trace = _Trace(self._backend, self._make_guards(), function, arguments, tensors)
        if trace.guards.obstacle is None:
            self._keep(kind, trace)
        else:
            self.obstacle = trace.guards.obstacle
            self._refusals += 1
            if self._refusals == 2:  # A first call may only have been setting something up.
                _log.info("updates are not traced, which would be faster: %s", self.obstacle)
        return trace.outputs()

    def _keep(self, kind: Hashable, trace: "_Trace") -> None:
        traces = self._traces
        traces[kind] = trace
        while len(traces) > _MOST_TRACES or sum(x.bytes for x in traces.values()) > _MOST_BYTES:
            traces.popitem(last=False)


class _Trace:
    """One call, made on copies of its tensors, into which those of later calls are copied."""

    def __init__(
        self,
        backend: Backend,
        guards: Guards,
        function: Callable[..., Outputs],
        arguments: tuple[Any, ...],
        tensors: list[Tensor],
    ) -> None:
        self.guards = guards
        self._inputs = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._constants: Outputs = {}
        copies = _with_tensors(arguments, iter(self._inputs))

        def call() -> Tensor:
            outputs = function(*copies)
            own = {name: x for name, x in outputs.items() if isinstance(x, Tensor)}
            self._shapes = {name: tuple(x.shape) for name, x in own.items()}
            self._constants = {name: x for name, x in outputs.items() if name not in own}
            return torch.cat([x.detach().reshape(-1).float() for x in own.values()])

        self._run, self._result, self.bytes = backend(call, guards)

    def run(self, tensors: list[Tensor]) -> Outputs:
        assert self._run is not None
        torch._foreach_copy_(self._inputs, tensors)
        self._run()
        return self.outputs()

    def outputs(self) -> Outputs:
        """Return a copy of what the last run gave."""
        result = self._result
        flat: Any = result.numpy().copy() if result.is_cpu else result.clone()
        outputs = dict(self._constants)
        start = 0
        for name, shape in self._shapes.items():
            stop = start + math.prod(shape)
            outputs[name] = flat[start:stop].reshape(shape) if shape else flat[start]
            start = stop
        return outputs


def _describe(value: Any, tensors: list[Tensor]) -> Hashable:
    """Return all of `value` but its tensors' contents, and add those tensors to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, tuple):
        return tuple([_describe(part, tensors) for part in value])
    if isinstance(value, dict):
        return *value, _describe(tuple(value.values()), tensors)
    if value is not None and dataclasses.is_dataclass(value):
        return _describe(vars(value), tensors)
    described: Hashable = value
    return described


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """Return `value` with other tensors, which are in the order that `_describe` found."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, tuple):
        return tuple(_with_tensors(part, tensors) for part in value)
    if isinstance(value, dict):
        return {name: _with_tensors(part, tensors) for name, part in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_with_tensors(vars(value), tensors))
    return value
