"""Call a function from a trace wherever that gives the same result, and otherwise as it is."""

import copy
import dataclasses
import logging
import math
import sys
import threading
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

        From a trace, each tensor comes as float32, without gradients.
        """
        # A profiler or a debugger is to see the function's own code.
        if sys.getprofile() or sys.gettrace():
            return function(*arguments)
        tensors: list[Tensor] = []
        try:
            # A trace uses the scratch memory and the helpers of the thread that made it.
            kind = function, threading.get_ident(), _describe(arguments, tensors)
        except _Untraceable as error:
            self._note_obstacle(str(error))
            return function(*arguments)
        trace = self._traces.pop(kind, None)
        if trace and trace.guards.hold():
            self._traces[kind] = trace
            self._tries = min(self._tries + _EARNED_BY_A_RUN, _MOST_TRACES)
            self.runs += 1
            return trace.run(tensors)
        if self._tries < 1:
            if trace:
                self._note_obstacle("an attribute or a global that it reads keeps changing", 2)
            self._tries += _EARNED_BY_A_CALL
            return function(*arguments)

        self._tries -= 1
        trace = _Trace(self._backend, self._make_guards(), function, arguments, tensors)
        if trace.guards.obstacle:
            self._note_obstacle(trace.guards.obstacle)
        else:
            self._keep(kind, trace)
        return trace.outputs()

    def _note_obstacle(self, obstacle: str, weight: int = 1) -> None:
        """Tell the user, once. A first call may only have been setting something up."""
        self.obstacle = obstacle
        if self._refusals < 2 <= self._refusals + weight:
            _log.info("updates are not traced, which would be faster: %s", obstacle)
        self._refusals += weight

    def _keep(self, kind: Hashable, trace: "_Trace") -> None:
        traces = self._traces
        traces[kind] = trace
        while len(traces) > _MOST_TRACES or sum(x.bytes for x in traces.values()) > _MOST_BYTES:
            traces.popitem(last=False)


class _Untraceable(Exception):
    """A trace could not tell a change in some argument."""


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
        copies = _with_tensors(arguments, (x.detach() for x in self._inputs))
        device = self._inputs[0].device if tensors else None

        def call() -> Tensor:
            outputs = function(*copies)
            own = {name: x for name, x in outputs.items() if isinstance(x, Tensor)}
            self._shapes = {name: tuple(x.shape) for name, x in own.items()}
            self._constants = {name: x for name, x in outputs.items() if name not in own}
            parts = [x.detach().reshape(-1).float() for x in own.values()]
            return torch.cat(parts) if parts else torch.empty(0, device=device)

        self._run, self._result, self.bytes = backend(call, guards)
        sizes = list(map(math.prod, self._shapes.values()))
        parts = self._result.split(sizes) if sizes else ()
        self._views = []  # Of each output in the result: its shape, strides and offset.
        for (name, shape), part in zip(self._shapes.items(), parts, strict=True):
            view = part.view(shape)
            self._views.append((name, (shape, view.stride(), view.storage_offset())))

    def run(self, tensors: list[Tensor]) -> Outputs:
        assert self._run is not None
        if tensors:
            torch._foreach_copy_(self._inputs, tensors)
        self._run()
        return self.outputs()

    def outputs(self) -> Outputs:
        """Return a copy of what the last run gave."""
        result = self._result.clone()
        return self._constants | {name: result.as_strided(*view) for name, view in self._views}


def _describe(value: Any, tensors: list[Tensor]) -> Hashable:
    """Return all of `value` but its tensors' contents, and add those tensors to `tensors`."""
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise _Untraceable("it is given a tensor that needs a gradient")
        tensors.append(value)
        return value.shape, value.dtype
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) is tuple:
        return tuple([_describe(part, tensors) for part in value])
    if type(value) is dict:
        return *value, _describe(tuple(value.values()), tensors)
    if dataclasses.is_dataclass(value):
        return type(value).__qualname__, _describe(vars(value), tensors)
    raise _Untraceable(f"it is given a {type(value).__name__}")


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """Return `value` with other tensors, which are in the order that `_describe` found."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, tuple):
        return tuple(_with_tensors(part, tensors) for part in value)
    if isinstance(value, dict):
        return {name: _with_tensors(part, tensors) for name, part in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        copied = copy.copy(value)
        vars(copied).update(_with_tensors(vars(value), tensors))
        return copied
    return value
