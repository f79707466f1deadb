"""Find the Python state that a call could read, so as to know for how long its trace is right.

While the call runs, each function that it enters is looked at: its arguments, the globals that it
names, and from those, every attribute that it names. Anything whose changes could go unnoticed,
such as a NumPy array, a random generator or `print`, rules a trace out. So does a call that changes
what it could read, since a trace would leave that undone.
"""

import builtins
import dis
import gc
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.engine.runner import is_in_memory

_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}
_OWN_LIBRARIES = "asyncrl.engine", "asyncrl.tracing"

_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "int", "isinstance"),
    *("len", "list", "map", "max", "min", "pow", "range", "reversed", "round", "slice", "sum"),
    *("super", "tuple", "zip"),
}
_IMMUTABLE = (type(None), type(...), int, float, str, slice, range, torch.dtype, torch.device)
_PLAIN_BASES = "ABC", "Generic", "Protocol", "object"
_ITERATOR = ".0"  # What a comprehension loops over, which its caller has had looked at.
# Methods that read or change something by no operation of torch's, and so unseen by a trace.
_UNSEEN = {
    Tensor: ("numpy", "tolist"),
    torch.Generator: ("manual_seed", "seed", "get_state", "set_state"),
}

GLOBAL_HOOKS = (
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_backward_pre_hooks,
    nn.modules.module._global_backward_hooks,
)
"""Torch's hooks for every module."""


class Guards:
    """What a call could read, as it was when the call began.

    All of the torch `modules` is guarded. The code of a Python module that `is_library` is not
    looked at, and so must read nothing that changes, but for tensors and torch modules.
    """

    def __init__(self, modules: Iterable[nn.Module], is_library: Callable[[str], bool]) -> None:
        self._is_library = is_library
        self.obstacle: str | None = None
        """Why the call can't be traced, if it can't."""
        self._seen: dict[tuple[int, tuple[str, ...]], Any] = {}
        self._getters: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._collections: list[Iterable[Any]] = []
        self._members: list[Any] = []
        self._tensors: list[Tensor] = []
        self._tensor_states: list[Any] = []
        self._namespaces: dict[int, Mapping[str, Any]] = {}
        self._namespace_sizes: list[int] = []
        self._frames: set[FrameType] = set()
        self._function = ""
        for hooks in GLOBAL_HOOKS:
            self._explore(hooks, (), "a hook")
        for module in modules:
            self._explore(module, (), "")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Look at the functions that this thread calls within the block."""
        was_collecting = gc.isenabled()
        gc.disable()  # It would run other objects' finalisers.
        sys.setprofile(self._hear)
        try:
            yield
        finally:
            sys.setprofile(None)
            self._frames.clear()
            if was_collecting:
                gc.enable()
        if not self.hold():
            self.refuse("it changes an attribute, a global or a collection")

    def hold(self) -> bool:
        """Say whether all is still as it was."""
        members = list(chain.from_iterable(self._collections))
        return (
            all(map(operator.is_, map(operator.call, self._getters), self._values))
            and len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and list(map(len, self._namespaces.values())) == self._namespace_sizes
            and list(map(_state_of, self._tensors)) == self._tensor_states
        )

    def refuse(self, obstacle: str) -> None:
        """Note why the call can't be traced, unless a reason is known already."""
        self.obstacle = self.obstacle or obstacle

    def _hear(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            for kind, names in _UNSEEN.items():
                if called.__name__ in names and isinstance(called.__self__, kind):
                    self.refuse(f"it calls {kind.__name__}.{called.__name__}")
        elif event == "call":
            module = frame.f_globals.get("__name__", "")
            if not (_is_known_library(module) or self._is_library(module)):
                self._enter(frame)

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        self._function = code.co_qualname
        global_names, obstacle = _read_code(code)
        if obstacle:
            self.refuse(f"{self._function} {obstacle}")
        for name in global_names:
            if name in frame.f_globals:
                self._watch(frame.f_globals, name, code.co_names)
            elif name not in _PURE_BUILTINS and not _is_exception(getattr(builtins, name, None)):
                self.refuse(f"{self._function} uses {name}")
        is_resumed = frame in self._frames  # A generator's own variables are of this call alone.
        self._frames.add(frame)
        for name, value in frame.f_locals.items():
            if not is_resumed and name != _ITERATOR:
                self._explore(value, code.co_names, name)

    def _watch(self, namespace: Mapping[str, Any], name: str, names: tuple[str, ...]) -> None:
        self._getters.append(partial(namespace.get, name))
        self._values.append(namespace[name])
        self._explore(namespace[name], names, name)

    def _watch_members(self, collection: Iterable[Any]) -> None:
        self._collections.append(collection)
        self._members += collection

    def _explore(self, value: Any, names: tuple[str, ...], label: str) -> None:
        """Guard `value`, known as `label`, and whatever attributes of those `names` lead to."""
        if isinstance(value, _IMMUTABLE) or (id(value), names) in self._seen:
            return
        is_new = (id(value), ()) not in self._seen
        self._seen[id(value), names] = self._seen[id(value), ()] = value
        if isinstance(value, Tensor):
            if is_new and is_in_memory(value):
                self._tensors.append(value)
                self._tensor_states.append(_state_of(value))
        elif isinstance(value, tuple | list | dict):
            members = value.values() if isinstance(value, dict) else value
            if is_new:
                self._watch_members(members)
            for member in members:
                self._explore(member, names, label)
        elif isinstance(value, FunctionType):
            for cell in value.__closure__ or () if is_new else ():
                self._getters.append(partial(_contents_of, cell))
                self._values.append(self._getters[-1]())
            self._explore_attributes([vars(value)], names)
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self._explore(value.__func__, names, label)
        elif isinstance(value, ModuleType | BuiltinFunctionType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if (name or "").partition(".")[0] not in (math.__name__, torch.__name__):
                self.refuse(f"{self._function} uses {label}")
        elif isinstance(value, type):
            self._explore_attributes(_own_namespaces(value), names)
        elif isinstance(value, nn.Module):
            if is_new:
                self._watch_module(value)
            for part in chain(value.children(), value.parameters(False), value.buffers(False)):
                self._explore(part, names, label)
            self._explore_attributes([vars(value), *_own_namespaces(type(value))], names)
        elif _is_plain_object(value):
            if is_new and self._is_library(type(value).__module__):
                self._watch_attributes(value)
            self._explore_attributes([vars(value), *_own_namespaces(type(value))], names)
        elif not isinstance(value, property):  # Its function will be entered, if it is read.
            self.refuse(f"{self._function} could read {label}, a {type(value).__name__}")

    def _explore_attributes(
        self, namespaces: list[Mapping[str, Any]], names: tuple[str, ...]
    ) -> None:
        for namespace in namespaces:
            if id(namespace) not in self._namespaces:
                self._namespaces[id(namespace)] = namespace
                self._namespace_sizes.append(len(namespace))
            for name in names:
                if name in namespace:
                    self._watch(namespace, name, names)

    def _watch_attributes(self, value: Any) -> None:
        """Guard all the attributes of an object whose own code reads them unobserved."""
        self._watch_members(vars(value).values())
        for name, attribute in vars(value).items():
            if isinstance(attribute, FunctionType | Tensor | nn.Module):
                self._explore(attribute, (), name)

    def _watch_module(self, module: nn.Module) -> None:
        self._watch_attributes(module)
        for parts in (module._parameters, module._buffers, module._modules):
            self._watch_members(parts.values())
        forward = module._forward_pre_hooks, module._forward_hooks
        for hooks in (*forward, module._backward_pre_hooks, module._backward_hooks):
            self._explore(hooks, (), "a hook")
        self._explore_attributes(_own_namespaces(type(module)), ("forward",))


def _contents_of(cell: CellType) -> Any:
    """Return the value of a closure's variable, or None if it has none yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _state_of(tensor: Tensor) -> Any:
    """Return what can change about a tensor, but for its values."""
    if not isinstance(tensor, nn.Parameter):
        return tensor.data_ptr()
    hooks = tensor._backward_hooks
    return tensor.data_ptr(), tensor.requires_grad, id(tensor.grad), hooks and tuple(hooks)


@cache
def _is_known_library(module: str) -> bool:
    is_generated = module.startswith("namedtuple_")
    return (
        module.partition(".")[0] in _LIBRARIES or module.startswith(_OWN_LIBRARIES) or is_generated
    )


@cache
def _read_code(code: CodeType) -> tuple[set[str], str | None]:
    """Return the globals that `code` names, and anything that it does which can't be guarded."""
    instructions = list(dis.get_instructions(code))
    names = {x.argval for x in instructions if x.opname.endswith("_GLOBAL")}
    for instruction in instructions:
        if instruction.opname == "IMPORT_NAME":
            return names, "has an import"
        if instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars:
            return names, f"changes {instruction.argval}"
    return names, None


def _own_namespaces(kind: type) -> list[Mapping[str, Any]]:
    """Return the attributes of a class and of its bases, but for those of libraries."""
    libraries = {*_LIBRARIES, "pydantic"}
    return [vars(x) for x in kind.__mro__ if x.__module__.partition(".")[0] not in libraries]


def _is_exception(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _is_plain_object(value: Any) -> bool:
    """Say whether all of an object's state is in its attributes, and read only by Python code."""
    kinds = type(value).__mro__
    libraries = (x for x in kinds if x.__module__.partition(".")[0] in _LIBRARIES)
    calls = (vars(x)["__call__"] for x in kinds if "__call__" in vars(x))
    return (
        hasattr(value, "__dict__")
        and all(x.__name__ in _PLAIN_BASES for x in libraries)
        and all(isinstance(call, FunctionType) for call in calls)
    )
