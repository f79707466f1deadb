"""Import what a name such as `package.module:Name` or `file.py:Name` stands for, and the reverse.

A run stores its code by such names. A built-in class is stored under a stable name, such as
`asyncrl:DensePolicy`, whatever file it is in. What can't be imported again, such as a lambda, is
stored as the mark `<unnamed ...>`, and the user must give it again.
"""

import importlib
import importlib.util
import os
import re
import sys
import traceback
import zlib
from collections.abc import Mapping
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from asyncrl.errors import UsageError, suggest

BUILT_IN_PATHS = {
    "asyncrl:DensePolicy": "asyncrl.nets.policy:DensePolicy",
    "asyncrl:GreedyPolicy": "asyncrl.nets.value_policies:GreedyPolicy",
    "asyncrl:NoisyPolicy": "asyncrl.nets.value_policies:NoisyPolicy",
    "asyncrl:SquashedPolicy": "asyncrl.nets.value_policies:SquashedPolicy",
    "asyncrl:GradientPolicy": "asyncrl.algorithms.a3c:GradientPolicy",
    "asyncrl:TrialPolicy": "asyncrl.algorithms.evolution:TrialPolicy",
    "asyncrl:RandomPolicy": "asyncrl.nets.uniform:RandomPolicy",
    "asyncrl:DiscretizeHeads": "asyncrl.envs.wrappers:DiscretizeHeads",
    "asyncrl:SplitHead": "asyncrl.envs.wrappers:SplitHead",
    "asyncrl:SumRewards": "asyncrl.envs.wrappers:SumRewards",
    "asyncrl:TimeLimit": "asyncrl.envs.wrappers:TimeLimit",
    "asyncrl:Buffer": "asyncrl.replay.buffer:Buffer",
    "asyncrl:TensorBoard": "asyncrl.stats.tensorboard:TensorBoard",
}
"""For the stable name under which each built-in class is stored, the path to import it from.

When a class moves, only its path here changes. Algorithms have theirs in `algorithms.BUILT_IN`.
"""
_BUILT_IN_NAMES = {path: name for name, path in BUILT_IN_PATHS.items()}
_UNNAMED = re.compile(r"<unnamed .*>")


def load_module(name: str) -> ModuleType:
    """Import a module or a `.py` file. The module may be in the current folder.

    That folder is put first on the path only if the module is there, since it may be a stranger's
    run.
    """
    try:
        if name.endswith(".py"):
            return _load_file(Path(name).expanduser().resolve())
        if is_in_current_folder(name.partition(".")[0]):
            _make_importable(Path.cwd())
        return importlib.import_module(name)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise UsageError(
            f"can't import {name}: {type(error).__name__}: {error}{where}. "
            "Check the name, and that `python` can import it from this folder."
        ) from error


def is_in_current_folder(module: str) -> bool:
    """Say whether a top-level module, not yet imported, would come from the current folder."""
    if not module or module in sys.modules:
        return False
    importlib.invalidate_caches()
    here = str(Path.cwd())
    spec = PathFinder.find_spec(module, [here])
    if spec and spec.loader is None:  # A mere folder of that name gives way to a real package.
        return not PathFinder.find_spec(module, [x for x in sys.path if x not in ("", here)])
    return spec is not None


def load_object(name: str) -> Any:
    """Import what `module:Name`, `file.py:Name` or a built-in's stable name stands for."""
    module_name, _, attribute = BUILT_IN_PATHS.get(name, name).rpartition(":")
    module = load_module(module_name)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise UsageError(
            f"{module_name} has no '{attribute}'. {suggest(attribute, known)}"
        ) from None


def absolute(name: str) -> str:
    """Return the form of `name` to store, which holds in any folder."""
    module_name, colon, attribute = name.rpartition(":")
    if module_name.endswith(".py"):
        module_name = str(Path(module_name).expanduser().resolve())
    return _stored_name(module_name + colon + attribute)


def name_of(value: Any, *, is_factory: bool = False) -> str:
    """Return the name by which another process can import a class, or else mark it as unnamed.

    A function has one too if it `is_factory`, which a stored name may be followed to.
    """
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if (is_factory or isinstance(value, type)) and value.__module__ != "__main__":
        found: Any = sys.modules.get(value.__module__)
        for attribute in name.split("."):
            found = getattr(found, attribute, None)
        if found is value:
            return _stored_name(f"{value.__module__}:{name}")
    return unnamed(name)


def unnamed(label: str) -> str:
    """Return what is stored in place of something that must be given again."""
    return f"<unnamed {label.rpartition('<locals>.')[2].strip('<>')}>"


def is_unnamed(value: Any) -> bool:
    """Say whether `value` is a mark that `unnamed` made."""
    return isinstance(value, str) and _UNNAMED.fullmatch(value) is not None


def has_unnamed(value: Any) -> bool:
    """Say whether anything within `value` is marked as unnamed."""
    if isinstance(value, Mapping):
        return any(map(has_unnamed, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return any(map(has_unnamed, value))
    return is_unnamed(value)


def storable(value: Any) -> Any:
    """Return `value` as the plain data that YAML holds, with the rest marked as unnamed."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping) and not any(isinstance(key, tuple) for key in value):
        return {storable(key): storable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(storable(item) for item in value)
    return unnamed(getattr(value, "__qualname__", type(value).__qualname__))


def _stored_name(path: str) -> str:
    """Return the stable name of the built-in class at `path`, or `path` for any other."""
    return _BUILT_IN_NAMES.get(path, path)


def _make_importable(folder: Path) -> None:
    """Put `folder` first on `sys.path`, unless it is there already."""
    if sys.path[-1] == str(folder):  # Where `_load_file` put it, as the last resort.
        sys.path.pop()
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _load_file(path: Path) -> ModuleType:
    """Import a `.py` file, under its own name if that is free, so that workers can too."""
    if not path.is_file():
        siblings = [str(other) for other in path.parent.glob("*.py")]
        raise UsageError(
            f"there is no file {path}. {suggest(str(path), siblings, 'Check its path.')}"
        )
    _make_importable(path.parent)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if path.stem.isidentifier():
        spec = importlib.util.find_spec(path.stem)
        if spec and spec.origin and Path(spec.origin).resolve() == path:
            return importlib.import_module(path.stem)
    # Another module has its name, so workers can't import it: they are sent its code instead.
    name = f"asyncrl_file_{zlib.crc32(bytes(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)
    return module
