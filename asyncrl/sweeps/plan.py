"""The plan of a sweep: its own settings, its search space, and the settings that trials share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import Field

from asyncrl.algorithms.settings import Section
from asyncrl.config import names
from asyncrl.config.cluster_schema import RaySettings
from asyncrl.config.layers import Layer, SettingLayers, check, flatten, merge
from asyncrl.config.specs import TrainingSpec
from asyncrl.errors import UsageError
from asyncrl.stats.metrics import RATING
from asyncrl.sweeps.runner import ray_for_runs, resolve_shared
from asyncrl.sweeps.space import Range, Space, read_space, usual_space

_SECTIONS = ("search", "sweep")
_NOT_FOR_TRIALS = ("dir", "seed", "time_limit", "launcher")
_UNTYPED = ("env_config.", "reset_options.", "model.encoder_config.", "policies.")
_EVALUATIONS = 5  # In a run, unless `eval.every_steps` is given.
_MOST_MILESTONES = 100
# However quickly a run trains, it must be scored at each milestone.
_FOR_TRIALS = {"eval.backlog": 2 * _EVALUATIONS, "every.log": 0.5, "keep_checkpoints": 1}


class SweepSettings(Section):
    """The section `sweep`: how many runs a sweep makes. See docs/sweeps.md."""

    trials: int = Field(20, ge=1, le=10_000)
    """Sets of values to try."""
    seeds: int = Field(2, ge=1, le=100)
    """Runs in each trial."""
    leaders: int = Field(3, ge=1, le=100)
    """How many of the best trials are run again, beside the defaults."""
    final_seeds: int = Field(5, ge=1, le=100)
    """Fresh seeds for each of those."""
    prune: bool = True
    """Stop a trial early if it is behind."""
    parallel: int | None = Field(None, ge=1, le=1 << 10)
    """Runs at once. Unset, it is the CPUs, as far as the memory allows."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that a sweep is to do."""

    settings: SweepSettings
    space: Space
    shared: list[Layer]
    """The settings of every run."""
    spec: TrainingSpec
    """Those, resolved."""
    folder: Path
    seed: int | None
    time_limit: float | None
    ray: RaySettings | None
    """What each run needs of Ray, if Ray is to place them."""
    milestones: list[int]
    """The counts of env steps at which trials are compared."""

    def layers(self, values: Mapping[str, Any], seed: int) -> list[Layer]:
        """Return the settings of one run, given its trial's values."""
        searched = Layer("the search", {**values, "seed": seed})
        return [Layer("the sweep", _FOR_TRIALS), *self.shared, searched]

    def config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the shared settings with a trial's `values`, as plain data."""
        shared = names.storable(merge(self.shared))
        shared.pop("trust", None)
        # Code that was given as an object has been given a name, if it has one.
        named = Layer("the names", _names_for(shared, self.spec.stored))
        return dict(names.storable(merge([Layer("", shared), named, Layer("the search", values)])))

    def identity(self) -> dict[str, Any]:
        """Return all that must be the same for a sweep to be resumed."""
        config = self.config({}) | {"env": self.spec.stored["env"]}
        for key in ("sinks", "workers", "faults", "every", "cluster"):
            config.pop(key, None)
        if self.spec.settings.faults.crash_reward is not None:
            config["faults"] = {"crash_reward": self.spec.settings.faults.crash_reward}
        search = {
            name: vars(own) if isinstance(own, Range) else names.storable(own.values)
            for name, own in self.space.items()
        }
        return config | {"search": search, "sweep": {"seeds": self.settings.seeds}}


async def make_plan(given: Sequence[Layer], usual_folder: Path) -> Plan:
    """Check a sweep's settings, and return its plan. Raise `UsageError` for the first mistake."""
    given = list(given)
    sections = merge([_only(layer, _SECTIONS) for layer in given])
    settings = check(SweepSettings, sections.get("sweep") or {}, given, ("sweep",))
    ordinary = [_without(layer, _SECTIONS) for layer in given]
    shared = [_without(layer, _NOT_FOR_TRIALS) for layer in ordinary]

    steps = await _find_budget(ordinary)
    defaults: dict[str, Any] = {"eval.every_steps": math.ceil(steps / _EVALUATIONS)}
    if not merge(shared).get("stop"):  # A preset's `return` would end trials at unequal steps.
        defaults["stop.steps"] = steps
    shared.insert(0, Layer("the sweep", defaults))
    own = (await resolve_shared([shared[0], *ordinary])).settings
    spec = await resolve_shared(shared)
    if own.eval.metric == RATING:
        raise UsageError(
            "the ratings of two runs can't be compared. Name an opponent to score trials against, "
            "as with eval.against=random."
        )

    if sections.get("search"):
        typed = {name: x for name, x in flatten(spec.stored) if not name.startswith(_UNTYPED)}
        space = read_space(sections["search"], typed, given)
    else:
        fixed = merge(shared).get("learn") or {}
        space = usual_space(spec.settings.learn, fixed, on_policy=spec.traits.on_policy)
    if not space:
        raise UsageError(
            "there is nothing to search. Add a section search, as docs/sweeps.md shows."
        )
    for name, dimension in space.items():
        for value in dimension.extremes():
            await resolve_shared([*shared, Layer("the search", {name: value})])

    count = min(math.ceil(steps / (own.eval.every_steps or steps)), _MOST_MILESTONES)
    return Plan(
        settings=settings,
        space=space,
        shared=shared,
        spec=spec,
        folder=(own.dir or usual_folder).expanduser().absolute(),
        seed=own.seed,
        time_limit=own.time_limit,
        ray=ray_for_runs(ordinary, spec),
        milestones=[steps * number // count for number in range(1, count + 1)],
    )


async def _find_budget(ordinary: list[Layer]) -> int:
    """Return the env steps that each run gets, as given or as its preset has them."""
    evaluates = Layer("the sweep", {"eval.every_steps": 1})
    if SettingLayers(given=ordinary).value("env") is None:
        raise UsageError("a sweep scores its trials on an env. Add one, as in env: CartPole-v1.")
    limits = (await resolve_shared([evaluates, *ordinary])).settings.limits
    steps = limits.get("steps", limits.get("env_steps"))
    if steps is None or not 1 <= steps < math.inf:
        raise UsageError(
            "trials are compared at equal counts of steps, so each needs a budget. Add one, as in "
            "stop: {steps: 100_000}."
        )
    return int(steps)


def _section_of(key: Any) -> str:
    return str(key).partition(".")[0]


def _names_for(given: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a run would store for each setting in `given` that holds an object."""
    own = {}
    for key, value in given.items():
        if isinstance(value, Mapping) and isinstance(stored.get(key), Mapping):
            own[key] = _names_for(value, stored[key])
        elif names.has_unnamed(value) and key in stored:
            own[key] = stored[key]
    return own


def _only(layer: Layer, sections: Sequence[str]) -> Layer:
    return replace(
        layer, values={k: v for k, v in layer.values.items() if _section_of(k) in sections}
    )


def _without(layer: Layer, sections: Sequence[str]) -> Layer:
    kept = {key: value for key, value in layer.values.items() if _section_of(key) not in sections}
    return replace(layer, values=kept)
