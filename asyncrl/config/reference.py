"""List every setting, with its default and its meaning, from the classes that check them."""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pydantic import BaseModel

from asyncrl.config.layers import merge
from asyncrl.config.names import storable
from asyncrl.config.registry import Component, learn_schema
from asyncrl.config.resolve import algorithm_preset, env_preset
from asyncrl.config.schema import Settings


@dataclass(frozen=True)
class Entry:
    name: str
    default: str
    """As `--set` takes it."""
    meaning: str


def list_settings(algorithm: Component | None = None, env: Component | None = None) -> list[Entry]:
    """The defaults are those of the algorithm's preset. With no algorithm, `learn` is left out."""
    if algorithm is None:
        return [entry for entry in _entries(Settings, {}) if entry.name != "learn"]
    values = merge([algorithm_preset(algorithm, env), env_preset(env)])
    values |= {"algo": algorithm.name, "env": env and env.name}
    learn = values.get("learn", {})
    shared = [entry for entry in _entries(Settings, values) if entry.name != "learn"]
    return [*shared, *_entries(learn_schema(algorithm, learn), learn, "learn.")]


def _entries(
    schema: type[BaseModel], values: Mapping[str, Any], prefix: str = ""
) -> Iterator[Entry]:
    meanings = {name: text for kind in schema.__mro__[::-1] for name, text in _docstrings(kind)}
    for name, field in schema.model_fields.items():
        if isinstance(default := field.get_default(call_default_factory=True), BaseModel):
            yield from _entries(type(default), values.get(name, {}), f"{prefix}{name}.")
        else:
            value = "required" if field.is_required() else storable(values.get(name, default))
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield Entry(prefix + name, text, field.description or meanings.get(name, ""))


def _docstrings(kind: type) -> Iterator[tuple[str, str]]:
    """Pydantic can read these too, but only as each class is made, which would slow every start."""
    if kind in BaseModel.__mro__:
        return
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    except (OSError, TypeError):  # It has no source file.
        return
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield name, " ".join(text.split())
