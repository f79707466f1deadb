"""Handle `${env:NAME}` in settings, which is stored and sent as it is, and filled in at use."""

import os
import re
from collections.abc import Mapping
from typing import Any

from asyncrl.errors import UsageError
from asyncrl.safe_text import note_secret

_REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")


def variables_in(value: Any) -> list[str]:
    """Return the names of the variables that text within `value` refers to."""
    if isinstance(value, str):
        return _REFERENCE.findall(value)
    if isinstance(value, Mapping | list | tuple | set):
        parts = value.values() if isinstance(value, Mapping) else value
        return [name for part in parts for name in variables_in(part)]
    return []


def note_secrets(value: Any) -> bool:
    """Say whether text within `value` refers to a variable, and have its value hidden."""
    names = variables_in(value)
    for name in names:
        note_secret(name)
    return bool(names)


def fill_secrets(value: Any) -> Any:
    """Return `value`, with each reference replaced by that variable of this process."""
    if type(value) is dict:
        return {key: fill_secrets(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(fill_secrets, value))
    return _REFERENCE.sub(_look_up, value) if type(value) is str else value


def _look_up(reference: re.Match[str]) -> str:
    if (name := reference[1]) not in os.environ:
        raise UsageError(
            f"the settings have {reference[0]}, but this host has no such variable. "
            f"Run `export {name}=...` first."
        )
    note_secret(name)
    return os.environ[name]
