"""Find what a name such as `package.module:Name` or `file.py:Name` stands for, and the reverse."""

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

from asyncrl.config import stored_names
from asyncrl.errors import UsageError, suggest

_UNNAMED = re.compile(r"<unnamed .*>")


def load_module(name: str) -> ModuleType:
    """Import a module or a `.py` file. The module may be in the current folder.

    That folder comes first only then, since it may be a stranger's run.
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
    """Say whether a top-level module that is yet to be imported would come from there."""
    if not module or module in sys.modules:
        return False
    importlib.invalidate_caches()
    spec = PathFinder.find_spec(module, [here := str(Path.cwd())])
    if spec and spec.loader is None:  # A mere folder of that name gives way to a real package.
        return not PathFinder.find_spec(module, [x for x in sys.path if x not in ("", here)])
    return spec is not None


def load_object(name: str) -> Any:
    """Return what `module:Name` or `file.py:Name` names, or a name in the registry."""
    home, _, attribute = stored_names.PATHS.get(name, name).rpartition(":")
    module = load_module(home)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise UsageError(f"{home} has no '{attribute}'. {suggest(attribute, known)}") from None


def absolute(name: str) -> str:
    """Return `name` in a form that holds in any folder."""
    home, colon, attribute = name.rpartition(":")
    if home.endswith(".py"):
        home = str(Path(home).expanduser().resolve())
    return stored_names.stored_name(home + colon + attribute)


def name_of(value: Any, *, is_factory: bool = False) -> str:
    """Return the name by which another process can import a class, or else mark it as unnamed.

    A function has one too if it `is_factory`, which a stored name may be followed to.
    """
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if (is_factory or isinstance(value, type)) and value.__module__ != "__main__":
        found: Any = sys.modules.get(value.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is value:
            return stored_names.stored_name(f"{value.__module__}:{name}")
    return unnamed(name)


def unnamed(label: str) -> str:
    """Return what is stored in place of something that must be given again."""
    return f"<unnamed {label.rpartition('<locals>.')[2].strip('<>')}>"


def is_unnamed(value: Any) -> bool:
    return isinstance(value, str) and _UNNAMED.fullmatch(value) is not None


def has_unnamed(value: Any) -> bool:
    """Say whether anything within `value` is marked as unnamed."""
    if isinstance(value, Mapping):
        return any(map(has_unnamed, [*value, *value.values()]))
    return any(map(has_unnamed, value)) if isinstance(value, list | tuple) else is_unnamed(value)


def storable(value: Any) -> Any:
    """Return `value` as the plain data that YAML holds, with the rest marked as unnamed."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping) and not any(isinstance(key, tuple) for key in value):
        return {storable(key): storable(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(storable(part) for part in value)
    return unnamed(getattr(value, "__qualname__", type(value).__qualname__))


def _make_importable(folder: Path) -> None:
    if sys.path[-1] == str(folder):  # Where `_load_file` put it, as the last resort.
        sys.path.pop()
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _load_file(path: Path) -> ModuleType:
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
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)
    return module
