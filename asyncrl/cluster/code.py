"""Send an env or an agent as code, to a guest that allows that and lacks the module it is in.

Only guests unpickle. The head never does.
"""

import io
import pickle
import site
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from asyncrl.errors import UsageError

_INSTALLED_FOLDERS = (
    Path(__file__).parents[1],
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)


def pickle_component(value: object) -> bytes:
    """Pickle `value`, with the code of all that it needs from the user's own files.

    What is installed, asyncrl included, travels by name, so the guest must have it too.
    """
    file = io.BytesIO()
    pickler = _UserCodePickler(file)
    try:
        pickler.dump(value)
    finally:
        for module in pickler.registered:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def unpickle_component(pickled: bytes, component: str) -> Any:
    """Load what the head has pickled, which runs its code. Raise `UsageError` if that fails."""
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise UsageError(
            f"the {component} that the head sent can't be loaded: {error!r}. Install the same "
            "Python and packages here."
        ) from error


class _UserCodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Has cloudpickle send each of the user's own modules by value, as it comes across them.

    cloudpickle's list of those is global, so the caller must unregister the `registered` ones.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.registered: list[ModuleType] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            self._register(sys.modules.get(value.__module__))
        elif isinstance(value, ModuleType):
            self._register(value)
        return super().reducer_override(value)

    def _register(self, module: ModuleType | None) -> None:
        if module is None or not _is_users_own(module):
            return
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.registered.append(module)


def _is_users_own(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if not file:
        return False
    return not any(Path(file).is_relative_to(str(folder)) for folder in _INSTALLED_FOLDERS)
