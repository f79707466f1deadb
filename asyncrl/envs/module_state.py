"""What an env's code uses beyond its own object: globals, class attributes and other libraries.

Workers import the env's module afresh, so the values that a script has set there are sent along.
And copies of an env can only interfere with each other if its code uses some such thing.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import io
import logging
import pickle
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from asyncrl.errors import UsageError

MAX_BYTES = 1 << 26
"""The largest pickle of one value that is sent to workers."""
_MAX_DEPTH = 16
_MAX_FUNCTIONS = 4096
_SCALARS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    np.generic,
    PurePath,
    enum.Enum,
)
# Libraries that hold no simulator of their own. `ctypes` may load one.
_STATELESS = {*sys.stdlib_module_names} - {"ctypes"} | {
    *("numpy", "gymnasium", "pettingzoo", "ale_py", "asyncrl", "anyio", "trio", "sniffio")
}
_INSTALLED = tuple({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})

Place = tuple[str, str, str]
"""A module, the qualified name of a class in it or "", and an attribute of that."""


@dataclasses.dataclass(frozen=True)
class CapturedValue:
    """A pickled value, and a fingerprint by which a worker can tell that it has the same."""

    data: bytes
    fingerprint: bytes | None


class CodeSurvey:
    """Finds the globals, class attributes and libraries that some code uses.

    It follows the names in the code of `roots`, through their packages and the user's modules.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.values: dict[Place, Any] = {}
        """The globals and class attributes that the code may read."""
        self.assigned_globals: set[Place] = set()
        """The globals that the code itself assigns."""
        self.uses_other_library = False
        self._assigned_attributes: set[str] = set()
        self._held_by_functions: list[Any] = []
        self._seen: dict[int, Any] = {}
        roots = list(roots)
        makers = [root.func if isinstance(root, functools.partial) else root for root in roots]
        self._modules = {str(getattr(maker, "__module__", "")) for maker in makers}
        self._packages = {_package(module) for module in self._modules} - _STATELESS
        for root in roots:
            self._visit(root)

    def may_share_state(self) -> bool:
        """Say whether there is anything through which two objects might affect each other."""
        for (module, owner, name), value in self.values.items():
            is_rebound = bool(owner) and name in self._assigned_attributes
            is_convention = bool(owner) and name == "metadata"
            is_own = _package(module) not in _STATELESS and not is_convention
            if is_own and (is_rebound or is_mutable(value)):
                return True
        assigns_global = any(
            _package(module) not in _STATELESS for module, _, _ in self.assigned_globals
        )
        return (
            assigns_global
            or self.uses_other_library
            or any(map(is_mutable, self._held_by_functions))
        )

    def _follows(self, module: str) -> bool:
        """Say whether to look into the code of `module`, and note if it is another library's."""
        if module in self._modules or _package(module) in self._packages:
            return True
        if _package(module) in _STATELESS:
            return False
        is_users = is_users_module(module)
        self.uses_other_library |= not is_users
        return is_users

    def _visit(self, value: Any) -> None:
        """Look into whatever code `value` is, holds or names."""
        if id(value) in self._seen or len(self._seen) >= _MAX_FUNCTIONS:
            return
        self._seen[id(value)] = value
        if isinstance(value, str):
            self._visit_id(value)
        elif isinstance(value, property):
            for accessor in (value.fget, value.fset):
                self._visit(accessor)
        elif isinstance(value, staticmethod | classmethod | MethodType):
            self._visit(value.__func__)
        elif isinstance(value, functools.partial | functools.cached_property):
            for part in (value.func, *getattr(value, "args", ())):
                self._visit(part)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif callable(value):
            self._follows(str(getattr(value, "__module__", None) or "builtins"))
            if hasattr(value, "cache_info"):  # As `functools.cache` makes a singleton.
                self._held_by_functions.append([value])

    def _visit_id(self, name: str) -> None:
        """Look into the env that is registered as `name`, if any, since a factory may make it.

        If its module isn't imported, nobody has changed it.
        """
        spec = gymnasium.registry.get(name)
        entry = spec.entry_point if spec else None
        if isinstance(entry, str):
            module, _, attribute = entry.partition(":")
            entry = getattr(sys.modules.get(module), attribute, None)
        if entry is not None:
            self._modules.add(str(getattr(entry, "__module__", "")))
            self._visit(entry)

    def _visit_class(self, kind: type) -> None:
        for owner in kind.__mro__:
            if self._follows(owner.__module__):
                for name, value in list(vars(owner).items()):
                    if callable(value) or not name.startswith(("__", "_abc")):
                        self._visit_value_at((owner.__module__, owner.__qualname__, name), value)

    def _visit_function(self, function: FunctionType) -> None:
        """Note the globals that a function's bytecode reads and assigns, and look into them."""
        module = str(function.__globals__.get("__name__"))
        self._visit(getattr(function, "__wrapped__", None))
        if not self._follows(module):
            return
        codes = list(_nested_code(function.__code__))
        names = dict.fromkeys(name for code in codes for name in code.co_names)
        instructions = [each for code in codes for each in dis.get_instructions(code)]
        for before, instruction in pairwise(instructions):
            name = instruction.argval
            if instruction.opname == "STORE_GLOBAL":
                self.assigned_globals.add((module, "", name))
            elif instruction.opname == "STORE_ATTR":
                self._assigned_attributes.add(name)
                is_global = before.opname == "LOAD_GLOBAL"
                owner = function.__globals__.get(before.argval) if is_global else None
                if isinstance(owner, ModuleType):
                    self.assigned_globals.add((owner.__name__, "", name))
            elif instruction.opname == "LOAD_CONST" and isinstance(name, str):
                self._visit_id(name)
            elif instruction.opname == "IMPORT_NAME":
                self._visit_module(name, names)
            elif instruction.opname == "LOAD_GLOBAL" and name in function.__globals__:
                self._visit_value_at((module, "", name), function.__globals__[name], names)
        self._held_by_functions += function.__defaults__ or ()
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                self._held_by_functions.append(cell.cell_contents)
                self._visit(cell.cell_contents)

    def _visit_module(self, module: str, names: Mapping[str, None]) -> None:
        """Look into those attributes of `module` that are among the `names` that some code uses."""
        if self._follows(module) and module in sys.modules:
            attributes = vars(sys.modules[module])
            for name in names.keys() & attributes.keys():
                rest = {other: None for other in names if other != name}
                self._visit_value_at((module, "", name), attributes[name], rest)

    def _visit_value_at(
        self, place: Place, value: Any, names: Mapping[str, None] | None = None
    ) -> None:
        """Note that the code may read `value` at `place`, and look into it."""
        if isinstance(value, ModuleType):
            self._visit_module(value.__name__, names or {})
        else:
            self.values[place] = value
            self._visit(value)


def is_mutable(value: Any) -> bool:
    """Say whether `value` could hold a simulator's state. Code, spaces and loggers don't."""
    if isinstance(value, tuple | frozenset):
        return any(map(is_mutable, value))
    is_code = callable(value) or isinstance(
        value, property | classmethod | functools.cached_property
    )
    inert = (*_SCALARS, ModuleType, gymnasium.Space, logging.Logger)
    return not (is_code or isinstance(value, inert))


def capture_values(roots: Iterable[Any]) -> dict[Place, CapturedValue]:
    """Pickle the settings that the code of `roots` may read, as they are in this process.

    A global that the code itself assigns is its state, and is left for each worker to make.
    """
    survey = CodeSurvey(roots)
    captured = {}
    for place, value in survey.values.items():
        module, _, _ = place
        is_sent_anyway = module == "__main__"
        if is_sent_anyway or place in survey.assigned_globals:
            continue
        is_replaced = isinstance(value, FunctionType) and value.__module__ != module
        with suppress(Exception):  # It can't be pickled after all.
            if is_replaced or _is_data(value):
                data = cloudpickle.dumps(value)
                if len(data) <= MAX_BYTES:
                    captured[place] = CapturedValue(data, _try_fingerprint(value))
    return captured


def restore_values(captured: Mapping[Place, CapturedValue]) -> None:
    """Set the values that another process captured, where this one's differ.

    One that can't be loaded or set is a `UsageError`, unless this process has the same already.
    """
    for (module, owner, name), value in captured.items():
        try:
            imported = import_module(module)
        except Exception:  # Building the env will say what is wrong with its module.
            continue
        path = [part for part in owner.split(".") if part]
        try:
            holder = functools.reduce(getattr, path, imported)
        except AttributeError:  # A class that can't be imported is sent whole, with its values.
            continue
        try:
            if name not in vars(holder) or _differs(vars(holder)[name], value.data):
                setattr(holder, name, pickle.loads(value.data))
        except Exception as error:
            if name in vars(holder) and _is_same(vars(holder)[name], value):
                continue
            raise UsageError(
                f"the env reads {'.'.join([module, *path, name])}, and a worker can't be given "
                f"the value that it has here ({error!r}). Pass it in env_config, or set workers=0."
            ) from error


def _differs(value: Any, data: bytes) -> bool:
    """Say whether `value` may differ from the one that was pickled as `data`."""
    is_comparable = isinstance(value, FunctionType) or _is_data(value)
    return not is_comparable or cloudpickle.dumps(value) != data


def _is_same(value: Any, captured: CapturedValue) -> bool:
    """Say whether `value` is the one that was captured, but for the order within its sets."""
    return captured.fingerprint is not None and _try_fingerprint(value) == captured.fingerprint


def _try_fingerprint(value: Any) -> bytes | None:
    """Return None for a value that can't be pickled, or that leads back to itself through a set."""
    with suppress(Exception):
        return _fingerprint(value)
    return None


def _fingerprint(value: Any) -> bytes:
    """Return a hash of a value's pickle that doesn't depend on the order within its sets.

    A set of strings is in another order in each process, and so is its plain pickle.
    """
    file = io.BytesIO()
    _SetSortingPickler(file).dump(value)
    return hashlib.sha256(file.getbuffer()).digest()


class _SetSortingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes each set as its members' fingerprints, sorted. What it writes can't be loaded."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):
            return type(value).__name__, sorted(map(_fingerprint, value))
        return None


def _is_data(value: Any, depth: int = 0) -> bool:
    """Say whether `value` is a setting or a table, and no handle to something in this process."""
    is_from_pandas = _package(type(value).__module__) == "pandas"
    if is_from_pandas or isinstance(value, (*_SCALARS, gymnasium.Space)):
        return True
    if isinstance(value, np.ndarray) or getattr(value, "is_cpu", None) is True:  # Or a tensor.
        return bool(value.nbytes <= MAX_BYTES)
    parts: Iterable[Any]
    if isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value
    elif isinstance(value, Namespace | SimpleNamespace) or _is_users_object(value):
        parts = vars(value).values()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        return False
    return depth < _MAX_DEPTH and all(_is_data(part, depth + 1) for part in parts)


def _is_users_object(value: Any) -> bool:
    is_instance = hasattr(value, "__dict__") and not callable(value)
    return is_instance and is_users_module(type(value).__module__)


def is_users_module(module: str) -> bool:
    """Say whether a module is the script or a file beside it, and not an installed library."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_loose = file.endswith(".py") and not file.startswith(_INSTALLED)
    return module == "__main__" or (is_loose and _package(module) not in _STATELESS)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and that of each function, class and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _package(module: str) -> str:
    return module.partition(".")[0]
