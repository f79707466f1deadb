"""Copy an env's `info` as plain data, which can cross a link whatever the env put there."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np

from asyncrl.data.trees import as_array

MAX_DEPTH = 16
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


def plain_info(info: Any, *, whole_objects: bool = False) -> Any:
    """Return a copy of `info` as plain data. A dataclass becomes a dict, other objects a `repr`.

    With `whole_objects`, an object that has public attributes becomes a dict of those instead.
    """
    if type(info) is dict and not info:
        return {}
    return _copy(info, (), whole_objects)


def split_infos(infos: Any, count: int) -> list[Any]:
    """Return each env's own `info`, from a vector env's: a list, or columns with `_key` masks."""
    if isinstance(infos, list | tuple) and len(infos) == count:
        return list(infos)
    split: list[dict[Any, Any]] = [{} for _ in range(count)]
    if not isinstance(infos, Mapping):
        return split
    for key, values in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        if isinstance(values, Mapping):
            values = split_infos(values, count)
        elif tuple(getattr(values, "shape", ()))[:1] == (count,):
            values = as_array(values)
        else:
            values = [values] * count
        mask = infos.get(f"_{key}")
        slots = range(count) if mask is None else as_array(mask).nonzero()[0][:count]
        for slot in slots:
            split[slot][key] = values[slot]
    return split


def _copy(value: Any, within: tuple[int, ...], whole_objects: bool) -> Any:
    """Copy one value. `within` holds the ids of the containers around it, to cut cycles short."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, float):
        return float(value)
    try:
        if isinstance(value, np.generic):
            item = value.item()
            return item if type(item) in _PLAIN else repr(value)
        if isinstance(value, np.ndarray) or hasattr(value, "detach"):
            array = as_array(value)
            if array.dtype.kind in "biufc":
                return array.copy()
            value = array.tolist()
        identity = id(value)
        if is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in fields(value)}
        elif whole_objects and not isinstance(value, Mapping | str | type | Enum):
            attributes = getattr(value, "__dict__", {})
            value = {name: part for name, part in attributes.items() if name[:1] != "_"} or value
        if not isinstance(value, dict | list | tuple | Mapping):
            return str.__str__(value) if isinstance(value, str) else repr(value)
        if identity in within or len(within) == MAX_DEPTH:
            return "..."
        within = (*within, identity)
        if isinstance(value, list | tuple):
            parts = [_copy(part, within, whole_objects) for part in value]
            return parts if isinstance(value, list) else tuple(parts)
        copied = {}
        for key, part in value.items():
            plain_key = key if type(key) in _PLAIN else _copy(key, within, whole_objects=False)
            copied[plain_key] = _copy(part, within, whole_objects)
        return copied
    except Exception:  # Even its `repr` may raise.
        return f"<{type(value).__name__}>"
