"""Settings come in layers, of which the later wins. Errors name the layer at fault."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from asyncrl.algorithms.settings import Section
from asyncrl.config.schema import CONFIG_VERSION, Settings, StatisticSettings
from asyncrl.errors import UsageError, suggest
from asyncrl.secret_values import note_secrets

Model = TypeVar("Model", bound=BaseModel)

MAX_DEPTH = 32
_TAKING_SECRETS = "env_config.", "eval.env_config.", "wrappers.", "model.encoder_config.", "learn."
_SECTIONS = {"learn", "stop", "statistics"} | {
    name for name, own in Settings.model_fields.items() if isinstance(own.default, BaseModel)
}


# What Stable-Baselines3's arguments are called here, so that an error can say.
_FROM_STABLE_BASELINES = {
    "activation_fn": ["model.activation"],
    "batch_size": ["learn.minibatch", "learn.batch"],
    "buffer_size": ["replay.capacity"],
    "clip_range": ["learn.clip"],
    "ent_coef": ["learn.entropy", "learn.alpha"],
    "env_kwargs": ["env_config"],
    "gradient_steps": ["learn.train_ratio"],
    "learning_rate": ["learn.lr"],
    "learning_starts": ["learn.warmup"],
    "n_envs": ["envs"],
    "n_epochs": ["learn.epochs"],
    "n_steps": ["learn.unroll"],
    "net_arch": ["model.hidden"],
    "policy_kwargs": ["model"],
    "target_update_interval": ["learn.target_every"],
    "tensorboard_log": ["sinks"],
    "total_timesteps": ["stop.steps"],
    "train_freq": ["learn.train_ratio"],
    "vf_coef": ["learn.value_weight"],
}


@dataclass(frozen=True)
class Layer:
    """`source` completes the phrase "unknown setting 'x' in ..."."""

    source: str
    values: Mapping[str, Any]
    lines: Mapping[tuple[str, ...], int] = field(default_factory=dict)
    """In a file, the line of each setting, by its path."""

    def nested(self) -> dict[str, Any]:
        """Return the values with dotted keys, such as `learn.lr`, moved into their sections."""
        nested: dict[str, Any] = {}
        made: dict[int, dict[str, Any]] = {}
        for key, value in self.values.items():
            if value is None and key in _SECTIONS:  # A heading with nothing under it.
                continue
            if key == "env_config" and value is None:
                nested[key] = None
                continue
            *sections, name = str(key).split(".")
            if len(sections) + _depth(value) >= MAX_DEPTH:
                raise UsageError(
                    f"'{key!s:.80}' in {self.source} is nested over {MAX_DEPTH} deep. Flatten it."
                )
            section = nested
            for part in sections:
                inner = section.get(part)
                if id(inner) not in made:  # The caller's own dict is not to be changed.
                    inner = section[part] = dict(inner) if isinstance(inner, Mapping) else {}
                    made[id(inner)] = inner
                section = made[id(inner)]
            section[name] = _overlay(section.get(name), value)
        return nested


@dataclass(frozen=True, kw_only=True)
class SettingLayers:
    """The layers that `resolve` lays over the presets, kept apart by whose word they are.

    That matters for a name of code: one that is stored may have been written by anyone.
    """

    given: Sequence[Layer]
    """The user's own, which win."""
    stored: Layer = field(default_factory=lambda: Layer("the defaults", {}))
    """Those of a run's folder or checkpoint, or of a guest's head."""
    suggested: Sequence[Layer] = ()
    """Ours, which lie beneath both."""

    def value(self, key: str) -> Any:
        """Return a setting by its dotted name, as it is given or else stored, or None."""
        value = self._given_value(key)
        if key in ("env", "algo") and isinstance(value, int | float | list):
            where = source_of((key,), self.given)
            raise UsageError(f"'{key}'{where} can't be {value!r:.80}: it should be one name.")
        return self._stored_value(key) if value is None else value

    def is_stored(self, key: str) -> bool:
        """Say whether `value(key)` comes from the stored layer."""
        return self._given_value(key) is None and self._stored_value(key) is not None

    def _given_value(self, key: str) -> Any:
        return dict(flatten(merge(self.given))).get(key)

    def _stored_value(self, key: str) -> Any:
        return dict(flatten(self.stored.nested())).get(key)


def merge(layers: Sequence[Layer]) -> dict[str, Any]:
    """Lay `layers` over one another. Sections merge key by key; a null `env_config` clears it."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if "policy_map" in layer.values:  # Or older names would outrank its patterns.
            merged.pop("policy_map", None)
        merged = _overlay(merged, layer.nested())
        if isinstance(version := merged.get("version"), int) and version > CONFIG_VERSION:
            raise UsageError(
                f"{layer.source} has settings of version {version}, and this asyncrl reads up to "
                f"{CONFIG_VERSION}. Upgrade asyncrl."
            )
    if merged.get("env_config", {}) is None:
        del merged["env_config"]
    return merged


def overriding(layers: Sequence[Layer]) -> dict[str, Any]:
    """`merge`, but with a null `env_config` if the layers clear that of a stored run."""
    is_cleared = any(layer.values.get("env_config", ()) is None for layer in layers)
    return merge(layers) | ({"env_config": None} if is_cleared else {})


def check(
    schema: type[Model], values: Any, layers: Sequence[Layer], section: tuple[str, ...] = ()
) -> Model:
    """Validate `values`, which came from `layers` and belong under `section`."""
    for name, value in flatten({".".join(section): values} if section else values):
        if note_secrets(value) and not f"{name}.".startswith(_TAKING_SECRETS):
            raise UsageError(
                f"'{name}'{source_of(tuple(name.split('.')), layers)} can't have ${{env:...}}, "
                f"which is for {', '.join(key[:-1] for key in _TAKING_SECRETS)}. "
                f'Have the shell fill it in, as in --set {name}="$NAME".'
            )
    try:
        return schema.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    path = (*section, *error["loc"])
    name, source = ".".join(map(str, path)), source_of(path, layers)
    if error["type"] == "extra_forbidden":
        raise UsageError(f"unknown setting '{name}'{source}. {_hint(schema, section, path)}")
    if error["type"] == "missing":
        raise UsageError(f"the setting '{name}' is required. Add it.")
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] in ("model_type", "dict_type"):
        problem = f"it is a section, so give keys within it, as in {name}.KEY=VALUE"
    elif error["type"] == "list_type":
        problem = "it should be a list, in [brackets]"
    elif error["type"] == "string_pattern_mismatch":
        problem = "it should be cpu, cuda, cuda:N or auto"
    problem = problem.replace("Input should", "it should").partition(", unable to")[0]
    raise UsageError(f"'{name}'{source} can't be {error['input']!r:.80}: {problem}.")


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting under its dotted name."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def are_equal(old: Any, new: Any) -> bool:
    """Compare two values of a setting, in which NaN is the same as NaN."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return old.keys() == new.keys() and all(are_equal(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and type(old) is type(new):
        return len(old) == len(new) and all(map(are_equal, old, new))
    return bool(old == new or (old != old and new != new))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, old value and new value of each setting that differs."""
    before, after = dict(flatten(old)), dict(flatten(new))
    for name in before | after:
        if not are_equal(before.get(name), after.get(name)):
            yield name, before.get(name), after.get(name)


def _depth(value: Any) -> int:
    """Count the levels of mappings within `value`, up to `MAX_DEPTH`."""
    level = [value]
    for depth in range(MAX_DEPTH):
        mappings = {id(part): part for part in level if isinstance(part, Mapping)}
        if not mappings:
            return depth
        level = [inner for part in mappings.values() for inner in part.values()]
    return MAX_DEPTH


def _overlay(under: Any, over: Any) -> Any:
    if not (isinstance(under, Mapping) and isinstance(over, Mapping)):
        return over
    return {**under, **{k: _overlay(under.get(k), v) for k, v in over.items()}}


def source_of(path: tuple[Any, ...], layers: Sequence[Layer]) -> str:
    for layer in reversed(layers):
        values: Any = layer.nested()
        for key in path:
            if isinstance(values, Mapping):
                if key not in values:
                    break
                values = values[key]
        else:
            known = (layer.lines.get(path[:end]) for end in range(len(path), 0, -1))
            line = next(filter(None, known), None)
            return f" in {layer.source}{f', line {line}' if line else ''}"
    return ""


def _hint(schema: type[BaseModel], section: tuple[str, ...], path: tuple[Any, ...]) -> str:
    prefix = "".join(f"{part}." for part in section)
    names = {*_names(schema, prefix), *(_names(Settings, "") if section else ())}
    # The right name in the wrong section is likelier than a similar name.
    for name in sorted(names):
        if name.rpartition(".")[2] == path[-1]:
            return f"Did you mean '{name}'?"
    synonyms = _FROM_STABLE_BASELINES.get(str(path[-1]).rpartition(".")[2])
    if synonyms:
        known = [name for name in synonyms if name in names]
        return f"Did you mean '{(known or synonyms)[0]}'?"
    if path[0] == "statistics":
        return suggest(str(path[-1]), StatisticSettings.model_fields)
    parent = "".join(f"{part}." for part in path[:-1])
    siblings = [
        name for name in names if name.startswith(parent) and "." not in name[len(parent) :]
    ]
    hint = suggest(str(path[-1]), [name.removeprefix(parent) for name in siblings])
    if section and schema.__module__ == Section.__module__:  # The agent declares none.
        hint += f" For one of its own, give the agent a class Settings({schema.__name__})."
    return hint.replace("mean '", f"mean '{parent}")


def _names(schema: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, own in schema.model_fields.items():
        yield prefix + name
        if isinstance(own.default, BaseModel):
            yield from _names(type(own.default), f"{prefix}{name}.")
