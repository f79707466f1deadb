"""The settings reference: every setting, with its default and its meaning.

It is read from the classes that check the settings, for `asyncrl settings` and docs/reference.md.
"""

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
    """One setting in the reference, under its dotted name."""

    name: str
    default: str
    """The default as text, in the form that `--set` takes."""
    meaning: str


def list_settings(algorithm: Component | None = None, env: Component | None = None) -> list[Entry]:
    """List every setting, with the defaults that the presets of `algorithm` and `env` give.

    With no algorithm, the section `learn` is left out.
    """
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
    """Yield the settings of a schema and its sections, with `values` in place of their defaults."""
    meanings: dict[str, str] = {}
    for kind in reversed(schema.__mro__):  # A subclass's docstring wins.
        meanings.update(_docstrings(kind))
    for name, field in schema.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if isinstance(default, BaseModel):
            yield from _entries(type(default), values.get(name, {}), f"{prefix}{name}.")
        else:
            value = "required" if field.is_required() else storable(values.get(name, default))
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield Entry(prefix + name, text, field.description or meanings.get(name, ""))


def _docstrings(kind: type) -> Iterator[tuple[str, str]]:
    """Yield the name and the docstring of each of a class's own fields, from its source.

    Pydantic can read these too, but only as each class is made, which would slow every start.
    """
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
