"""`${env:NAME}` in a setting. It is stored and sent as it is, and filled in where it is used."""

import json
import os
import re
from typing import Any
from urllib.parse import quote, quote_plus

from asyncrl.errors import UsageError

_REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")
_SHORTEST_HIDDEN = 8  # A shorter value, such as a port, would also be found where it isn't meant.
_names: set[str] = set()


def note_secrets(value: Any) -> bool:
    """Say whether text within `value` refers to a variable, and have `hide_secrets` cover it."""
    if isinstance(value, dict | list | tuple):
        return sum(map(note_secrets, value.values() if isinstance(value, dict) else value)) > 0
    _names.update(found := _REFERENCE.findall(value) if isinstance(value, str) else [])
    return bool(found)


def fill_secrets(value: Any) -> Any:
    """Return `value`, with each reference replaced by that variable of this process."""
    if type(value) is dict:
        return {key: fill_secrets(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(fill_secrets, value))
    return _REFERENCE.sub(_look_up, value) if type(value) is str else value


def hide_secrets(text: str) -> str:
    """Put the references back in the text of an error, which is to be logged and stored."""
    for name in sorted(_names):
        if len(value := os.environ.get(name, "")) >= _SHORTEST_HIDDEN:
            escaped = repr(value)[1:-1], json.dumps(value)[1:-1], quote(value), quote_plus(value)
            for form in (value, *escaped, quote(value, safe="")):
                text = text.replace(form, f"${{env:{name}}}")
    return text


def _look_up(reference: re.Match[str]) -> str:
    if (name := reference[1]) not in os.environ:
        raise UsageError(
            f"the settings have {reference[0]}, but this host has no such variable. "
            f"Run `export {name}=...` first."
        )
    _names.add(name)
    return os.environ[name]
