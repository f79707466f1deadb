"""The running statistics of wrappers such as `NormalizeObservation`, which are part of a policy.

They are objects with a `mean`, a `var` and a `count`, as Gymnasium's `RunningMeanStd` and its many
copies are. An env may keep such a thing for its own ends, so the names must say that it normalises.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv

from asyncrl.envs.context import env_context
from asyncrl.envs.proxy_wrappers import layers_of

ATTRIBUTE = "asyncrl/wrapper_statistics"
"""The name under which they are read and set like an env's attribute."""
FROZEN = "frozen"
"""Among the statistics, a flag that they are to be updated no more."""

Statistics = dict[str, Any]
"""By the wrapper's class and attribute, such as `NormalizeObservation.obs_rms`: its moments."""
_MOMENTS = "mean", "var", "count"


def read_statistics(env: Any) -> Statistics:
    """Return a copy of the statistics in `env`. Those of a vector env's sub-envs are pooled."""
    return pool(
        [
            {name: {key: np.array(getattr(moments, key)) for key in _MOMENTS}}
            for name, _, moments in _find(env)
        ]
    )


def load_statistics(env: Any, statistics: Mapping[str, Any]) -> set[str]:
    """Put statistics into the wrappers of `env`, and return the names that it had a place for.

    In an evaluation's env, they are always frozen.
    """
    loaded = set()
    for name, layer, moments in _find(env):
        if name in statistics:
            for key in _MOMENTS:
                setattr(moments, key, np.array(statistics[name][key])[()])
            if statistics.get(FROZEN) or env_context().evaluation:
                if hasattr(type(layer), "update_running_mean"):
                    layer.update_running_mean = False
                else:
                    moments.update = _ignore
            loaded.add(name)
    return loaded


def pool(copies: Sequence[Statistics]) -> Statistics:
    """Return the statistics of all that several copies of an env have seen, as those of one."""
    pooled = {}
    for name in dict.fromkeys(name for copy in copies for name in copy):
        means, variances, counts = (
            np.array([copy[name][key] for copy in copies if name in copy]) for key in _MOMENTS
        )
        weights = counts if counts.sum() else None
        mean = np.average(means, 0, weights)
        variance = np.average(variances + (means - mean) ** 2, 0, weights)
        dtype = np.result_type(means, np.float32)
        pooled[name] = {
            "mean": np.asarray(mean, dtype),
            "var": np.asarray(variance, dtype),
            "count": float(counts.mean()),
        }
    return pooled


def as_assignment(statistics: Statistics) -> dict[str, dict[int, Statistics]]:
    """Return the attribute to set in envs that play a trained policy: its statistics, frozen."""
    return {ATTRIBUTE: {0: statistics | {FROZEN: True}}} if statistics else {}


def of_observations(statistics: Mapping[str, Any]) -> set[str]:
    """Return the names of the statistics that a policy may depend on: all but the rewards'."""
    return {name for name in statistics if name != FROZEN and not name.endswith(".return_rms")}


def _find(env: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name of each set of statistics in `env`, the layer that holds it, and itself."""
    seen: Counter[tuple[str, str]] = Counter()
    bare = getattr(env, "unwrapped", env)
    for layer in reversed(list(layers_of(env))):
        kind = type(layer).__name__
        for attribute, value in getattr(layer, "__dict__", {}).items():
            fields = getattr(value, "__dict__", {})
            normalizes = attribute.endswith("rms") or (layer is not bare and "Normali" in kind)
            if normalizes and all(key in fields and not callable(fields[key]) for key in _MOMENTS):
                seen[kind, attribute] += 1
                number = seen[kind, attribute]  # From the second on, it is part of the name.
                yield f"{kind}{number if number > 1 else ''}.{attribute}", layer, value
    if isinstance(bare, SyncVectorEnv):
        for part in bare.envs:
            yield from _find(part)


def _ignore(*arguments: Any, **keywords: Any) -> None:
    """Stands in for the `update` of statistics whose wrapper has no switch to freeze them."""
