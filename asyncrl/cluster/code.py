"""Pickle an env or an agent for a guest that allows code, and lacks the module that it is in."""

import io
import pickle
import site
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from asyncrl.cluster.allocation import Refusal

_INSTALLED = (
    Path(__file__).parents[1],
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What is in the user's own files travels whole. What is installed travels by name."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.registered: list[ModuleType] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            self._send_whole(sys.modules.get(value.__module__))
        elif isinstance(value, ModuleType):
            self._send_whole(value)
        return super().reducer_override(value)

    def _send_whole(self, module: ModuleType | None) -> None:
        file = getattr(module, "__file__", None)
        is_own = file and not any(Path(file).is_relative_to(str(place)) for place in _INSTALLED)
        if module and is_own and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.registered.append(module)


def pickle_whole(value: Any, part: str) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except (TypeError, pickle.PicklingError, RuntimeError) as error:
        raise Refusal(f"the {part} can't be sent: {error}. Install it on the guest.") from None
    finally:
        for module in pickler.registered:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()
