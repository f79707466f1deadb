"""Merge layers of settings, of which the later wins, and check the result against a schema.

An error names the layer at fault, and in a file the line.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from asyncrl.algorithms.settings import Section
from asyncrl.config.schema import CONFIG_VERSION, Settings, StatisticSettings
from asyncrl.errors import UsageError, suggest
from asyncrl.secret_values import note_secrets

Model = TypeVar("Model", bound=BaseModel)

MAX_DEPTH = 32
# The settings within which `${env:NAME}` may stand for a secret.
_TAKING_SECRETS = "env_config.", "eval.env_config.", "wrappers.", "model.encoder_config.", "learn."
_SECTIONS = {"learn", "stop", "statistics"} | {
    name for name, info in Settings.model_fields.items() if isinstance(info.default, BaseModel)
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
    """The settings that come from one source, such as a file, a flag or a preset."""

    source: str
    """Words that complete the phrase "unknown setting 'x' in ..."."""
    values: Mapping[str, Any]
    lines: Mapping[tuple[str, ...], int] = field(default_factory=dict)
    """In a file, the line of each setting, by its path."""

    def nested(self) -> dict[str, Any]:
        """Return the values with dotted keys, such as `learn.lr`, moved into their sections."""
        nested: dict[str, Any] = {}
        made: dict[int, dict[str, Any]] = {}  # The dicts that were made here, by their `id`.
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
            for heading in sections:
                inner = section.get(heading)
                if id(inner) not in made:  # The caller's own dict is not to be changed.
                    inner = dict(inner) if isinstance(inner, Mapping) else {}
                    section[heading] = inner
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
    """The user's own settings, which win."""
    stored: Layer = field(default_factory=lambda: Layer("the defaults", {}))
    """The settings of a run's folder or checkpoint, or of a guest's head."""
    suggested: Sequence[Layer] = ()
    """The settings that the calling code suggests, which lie beneath both."""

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
        version = merged.get("version")
        if isinstance(version, int) and version > CONFIG_VERSION:
            raise UsageError(
                f"{layer.source} has settings of version {version}, and this asyncrl reads up to "
                f"{CONFIG_VERSION}. Upgrade asyncrl."
            )
    if merged.get("env_config", {}) is None:
        del merged["env_config"]
    return merged


def overriding(layers: Sequence[Layer]) -> dict[str, Any]:
    """Merge layers that are to override a stored run's settings.

    Unlike `merge`, this keeps a null `env_config`, which is to clear the stored one.
    """
    merged = merge(layers)
    if any(layer.values.get("env_config", ()) is None for layer in layers):
        merged["env_config"] = None
    return merged


def check(
    schema: type[Model], values: Any, layers: Sequence[Layer], section: tuple[str, ...] = ()
) -> Model:
    """Return `values` as an instance of `schema`, or raise `UsageError` for the first mistake.

    The error says which of `layers` that came from. `section` is the path that the values belong
    under. Any variables that they name are noted as secrets.
    """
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
    name = ".".join(map(str, path))
    source = source_of(path, layers)
    if error["type"] == "extra_forbidden":
        raise UsageError(f"unknown setting '{name}'{source}. {_hint(schema, section, path)}")
    if error["type"] == "missing":
        raise UsageError(f"the setting '{name}' is required. Add it.")
    problem = _describe_problem(name, kind=error["type"], message=error["msg"])
    raise UsageError(f"'{name}'{source} can't be {error['input']!r:.80}: {problem}.")


def _describe_problem(name: str, *, kind: str, message: str) -> str:
    """Put Pydantic's complaint about a setting's value into our own words."""
    if kind in ("model_type", "dict_type"):
        return f"it is a section, so give keys within it, as in {name}.KEY=VALUE"
    if kind == "list_type":
        return "it should be a list, in [brackets]"
    if kind == "string_pattern_mismatch":  # Only `device` has a pattern.
        return "it should be cpu, cuda, cuda:N or auto"
    problem = message.removeprefix("Value error, ").replace("Input should", "it should")
    return problem.partition(", unable to")[0]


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
    before = dict(flatten(old))
    after = dict(flatten(new))
    for name in before | after:
        if not are_equal(before.get(name), after.get(name)):
            yield name, before.get(name), after.get(name)


def _depth(value: Any) -> int:
    """Count the levels of mappings within `value`, up to `MAX_DEPTH`."""
    level = [value]
    for depth in range(MAX_DEPTH):
        # By `id`, so that a mapping that appears many times is visited once.
        mappings = {id(item): item for item in level if isinstance(item, Mapping)}
        if not mappings:
            return depth
        level = [inner for mapping in mappings.values() for inner in mapping.values()]
    return MAX_DEPTH


def _overlay(under: Any, over: Any) -> Any:
    """Return `over` laid on `under`: key by key if both are mappings, or else just `over`."""
    if not (isinstance(under, Mapping) and isinstance(over, Mapping)):
        return over
    return {**under, **{k: _overlay(under.get(k), v) for k, v in over.items()}}


def source_of(path: tuple[Any, ...], layers: Sequence[Layer]) -> str:
    """Say which layer gave the setting at `path`, as in " in run.yaml, line 3", or return ""."""
    for layer in reversed(layers):
        if not _gives(layer, path):
            continue
        for end in range(len(path), 0, -1):  # A list's item has only the line of its setting.
            line = layer.lines.get(path[:end])
            if line:
                return f" in {layer.source}, line {line}"
        return f" in {layer.source}"
    return ""


def _gives(layer: Layer, path: tuple[Any, ...]) -> bool:
    """Say whether a layer has the setting at `path`, or a value such as a list that holds it."""
    values: Any = layer.nested()
    for key in path:
        if not isinstance(values, Mapping):
            break
        if key not in values:
            return False
        values = values[key]
    return True


def suggest_synonym(name: str, known: Collection[str]) -> str | None:
    """Return a sentence that offers our setting for an argument of Stable-Baselines3's, or None.

    If the argument may stand for several, the first that is `known` is offered.
    """
    synonyms = _FROM_STABLE_BASELINES.get(name.rpartition(".")[2])
    if not synonyms:
        return None
    ours = next((synonym for synonym in synonyms if synonym in known), synonyms[0])
    return f"Did you mean '{ours}'?"


def _hint(schema: type[BaseModel], section: tuple[str, ...], path: tuple[Any, ...]) -> str:
    """Return a sentence that suggests what the unknown setting at `path` was meant to be."""
    prefix = "".join(f"{key}." for key in section)
    names = set(_names(schema, prefix))
    if section:
        names.update(_names(Settings, ""))
    # The right name in the wrong section is likelier than a similar name.
    for name in sorted(names):
        if name.rpartition(".")[2] == path[-1]:
            return f"Did you mean '{name}'?"
    synonym = suggest_synonym(str(path[-1]), names)
    if synonym:
        return synonym
    if path[0] == "statistics":
        return suggest(str(path[-1]), StatisticSettings.model_fields)
    parent = "".join(f"{key}." for key in path[:-1])
    siblings = [
        name for name in names if name.startswith(parent) and "." not in name[len(parent) :]
    ]
    hint = suggest(str(path[-1]), [name.removeprefix(parent) for name in siblings])
    if section and schema.__module__ == Section.__module__:  # The agent declares none.
        hint += f" For one of its own, give the agent a class Settings({schema.__name__})."
    return hint.replace("mean '", f"mean '{parent}")


def _names(schema: type[BaseModel], prefix: str) -> Iterator[str]:
    """Yield the dotted name of each setting and each section of a schema."""
    for name, info in schema.model_fields.items():
        yield prefix + name
        if isinstance(info.default, BaseModel):
            yield from _names(type(info.default), f"{prefix}{name}.")
