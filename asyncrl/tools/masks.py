"""Look for an action mask that an env gives under a name which training would not look for."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from asyncrl.data.spaces import MASK, Spaces, has_mask, leaves
from asyncrl.data.trees import path_name
from asyncrl.envs.masks import METHOD, count_options
from asyncrl.tools.findings import Problem

_LIKELY = re.compile("mask|legal|valid|avail|allow|feasible", re.IGNORECASE)


def find_unused_masks(base: Any, found: Spaces, info: Any) -> Iterator[Problem]:
    """A likely mask has such a name, and an entry for each option. `base` has no wrappers."""
    options = count_options(found.action)
    if not options or has_mask(found.observation):
        return
    keys = {
        path_name(path): "its observation"
        for space in (found.observation, base.observation_space)
        for path, leaf in leaves(space)
        if np.prod(leaf.shape or ()) == options
    }
    for key, value in info.items() if isinstance(info, Mapping) else ():
        with suppress(ValueError):  # It is ragged.
            if np.size(value) == options and np.isin(value, (0, 1)).all():
                keys[str(key)] = "its info"
    for key, place in keys.items():
        if _LIKELY.search(key):
            yield Problem(
                f"has what looks like an action mask in {place}, '{key}', which goes unused",
                f"To have it obeyed, add --set model.mask={key}, or name it {MASK}.",
            )
    for name in dir(type(base)):
        is_about_actions = re.search("mask|action|move", name) and not name.startswith("_")
        if is_about_actions and _LIKELY.search(name):
            yield Problem(
                f"has {name}, which looks like an action mask and goes unused",
                f"To have it obeyed, define {METHOD}() to return a flag for each option.",
            )
