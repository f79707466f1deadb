"""Find PettingZoo envs, by the ids in its registries or by the modules that hold them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncrl.config import names
from asyncrl.errors import UsageError, how_to_install


def find_id(name: str) -> tuple[Callable[..., Any], str] | None:
    """Look up an id in PettingZoo's registries. Return the env's factory and its full id, or None.

    The env's parallel form is preferred, if it has one.
    """
    pettingzoo = _import_with_registry()
    if pettingzoo is None:
        return None
    if name.startswith("mpe/") and find_spec("mpe2"):
        import_module("mpe2")
    for kind in ("parallel", "aec"):
        with suppress(pettingzoo.env_registry.exceptions.PettingZooRegistryError):
            spec = pettingzoo.spec(kind, name)
            cycles = {} if spec.max_cycles is None else {"max_cycles": spec.max_cycles}
            entry = spec.entry_point
            factory = names.load_object(entry) if isinstance(entry, str) else entry
            return partial(factory, **(cycles | spec.kwargs)), spec.id
    return None


def remedy(name: str) -> str:
    """Say what to install, if `name` looks like an id from a registry that is missing."""
    if "/" in name and _import_with_registry() is None:
        return f" It may be one of PettingZoo's. {how_to_install('pettingzoo')}"
    if name.startswith("mpe/") and not find_spec("mpe2"):
        return " It needs mpe2. Install it with: pip install mpe2"
    return ""


def ids() -> list[str]:
    """List the ids in PettingZoo's registry, or none if there is no such registry."""
    pettingzoo = _import_with_registry()
    return list(pettingzoo.aec_registry) if pettingzoo else []


def find_module(name: str) -> ModuleType | None:
    """Import `name`, if it is a module or a file and not just a misspelt id."""
    if name.endswith(".py") or (name.isidentifier() and Path(f"{name}.py").is_file()):
        return names.load_module(name)
    if "." not in name or not all(word.isidentifier() for word in name.split(".")):
        return None
    try:
        return names.load_module(name)
    except UsageError as error:
        raise UsageError(f"unknown env '{name}': {error}") from error


def _import_with_registry() -> ModuleType | None:
    """Import PettingZoo, unless it is missing, or is of a release from before its registry."""
    with suppress(ImportError):
        pettingzoo = import_module("pettingzoo")
        if hasattr(pettingzoo, "aec_registry"):
            return pettingzoo
    return None
