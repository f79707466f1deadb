"""Carry over the statistics of a `VecNormalize`, which Stable-Baselines3 saves apart from a model.

Without them, a model that was trained under one acts on inputs that it has never seen.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.data.spaces import Space, leaves
from asyncrl.data.trees import Array, path_name
from asyncrl.errors import UsageError
from asyncrl.importing.archives import read_file, refusing_damage
from asyncrl.importing.pickles import Call, as_array, describe, items_of
from asyncrl.importing.saved_model import SavedModel, Unsupported
from asyncrl.importing.spaces import input_spans
from asyncrl.nets.features import CLIP

_WIDEST_CLIP = 1000.0  # In standard deviations. A wider one only means that there is to be none.


@dataclass(frozen=True)
class ObservationStatistics:
    """What our normaliser needs in order to make the model's inputs, each [inputs].

    Ours always clips at `CLIP`. For another limit, `variance` is stretched so that the two fall
    together, and the first layer's weights are multiplied by `gain` to make up for that.
    """

    mean: Array
    variance: Array
    gain: Array


@dataclass(frozen=True)
class Normalization:
    """How a model's observations and rewards were normalised. By default, they were not."""

    observations: ObservationStatistics | None = None
    return_variance: float | None = None
    """Rewards were divided by its square root."""


def read_normalization(path: Path, observation: Space) -> Normalization:
    """Read what `VecNormalize.save` wrote, for a model with this observation space."""
    with refusing_damage(path, "VecNormalize.save"):
        described = describe(read_file(path))
        if not (isinstance(described, Call) and described.name == "VecNormalize"):
            raise TypeError("it holds no VecNormalize")
        state = described.state
        observations = _read_observations(path, state, observation) if state["norm_obs"] else None
        return_variance = None
        if state["norm_reward"]:
            _, variance = _read_moments(state["ret_rms"], state)
            return_variance = float(variance.item())
        return Normalization(observations, return_variance)


def shows_vec_normalize(model: SavedModel, observation: Space) -> bool:
    """Say whether the model's last observations prove that it was trained under a `VecNormalize`.

    PPO keeps an original observation only then. The others always keep one, so for them the proof
    is a last observation that the env can't have given, beside an original that it can.
    """
    original = model.value("_last_original_obs")
    if original is None:
        return False
    if model.algorithm == "ppo":
        return True
    last = model.value("_last_obs")
    if last is None:
        return False
    for path, leaf in leaves(observation):
        if isinstance(leaf, spaces.Box):
            raw, seen = (as_array(items_of(x)[path[0]] if path else x) for x in (original, last))
            if raw.dtype != seen.dtype or (_is_within(raw, leaf) and not _is_within(seen, leaf)):
                return True
    return False


def _is_within(values: Array, box: spaces.Box) -> bool:
    return bool(((box.low <= values) & (values <= box.high)).all())


def _read_observations(path: Path, state: dict[str, Any], space: Space) -> ObservationStatistics:
    saved = state["obs_rms"]
    if isinstance(saved, dict):
        moments: dict[Any, Any] = {(key,): value for key, value in saved.items()}
    else:
        moments = {(): saved}
    spans = input_spans(space)
    mismatch = UsageError(
        f"{path} has the statistics of other observations than the model's, {space}. Give the "
        "file that was saved with this model."
    )
    if not moments.keys() <= spans.keys():
        raise mismatch
    gain = min(float(as_array(state["clip_obs"]).item()), _WIDEST_CLIP) / CLIP
    if not gain > 0:
        raise ValueError("its clip_obs is not over 0")

    size = spaces.flatdim(space)
    statistics = ObservationStatistics(np.zeros(size), np.ones(size), np.ones(size))
    for entry, leaf in leaves(space):
        name = path_name(entry) or "the observation"
        if entry in moments:
            mean, variance = _read_moments(moments[entry], state)
            if not isinstance(leaf, spaces.Box) or mean.shape != leaf.shape:
                raise mismatch
            if leaf.dtype == bool:
                raise Unsupported.because(path, f"it normalises {name}, which is boolean")
            statistics.mean[spans[entry]] = mean.ravel()
            statistics.variance[spans[entry]] = variance.ravel() * gain**2
            statistics.gain[spans[entry]] = gain
        elif isinstance(leaf, spaces.Box) and max(-float(leaf.low.min()), leaf.high.max()) > CLIP:
            reason = f"its norm_obs_keys leave out {name}, which would be clipped at {CLIP:g} here"
            raise Unsupported.because(path, reason)
    return statistics


def _read_moments(described: Call, state: dict[str, Any]) -> tuple[Array, Array]:
    """Return the mean of a `RunningMeanStd`, and its variance with the normaliser's epsilon."""
    mean = as_array(described.state["mean"])
    variance = as_array(described.state["var"]) + as_array(state["epsilon"]).item()
    are_usable = np.isfinite(mean) & (variance > 0) & (variance < math.inf)
    if mean.shape != variance.shape or not are_usable.all():
        raise ValueError("its statistics are not finite and positive")
    return mean, variance
