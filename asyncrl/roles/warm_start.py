"""A warm start: beginning a learner from weights that another run saved, as `init.run` asks."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from asyncrl.data.trees import Path, path_name, tree_leaves, tree_map
from asyncrl.errors import UsageError
from asyncrl.wire import message

_NAMES_SHOWN = 20


@message
class WarmStart:
    """The weights of another run that a new learner is to begin with."""

    source: str
    """That run, as the user named it."""
    state: dict[str, Any]
    """What its learner saved. A weight's name is its path within this."""
    pattern: str
    """The setting `init.only`: the names of the weights to take."""

    def apply(self, fresh: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
        """Return a new learner's state, with the matching weights under `keys` replaced."""
        chosen = self._choose(keys)
        own = dict(tree_leaves(fresh))
        for path, value in chosen.items():
            if path not in own or _shape(own[path]) != _shape(value):
                here = f"has shape {_shape(own[path])}" if path in own else "is missing"
                raise UsageError(
                    f"'{path_name(path)}' has shape {_shape(value)} in {self.source}, but {here} "
                    "here. Use the same algorithm and model, or leave it out with init.only."
                )
        values = iter((own | chosen).values())
        return dict(tree_map(lambda _: next(values), fresh))

    def _choose(self, keys: Iterable[str]) -> dict[Path, Any]:
        offered = dict(tree_leaves({key: self.state[key] for key in keys if key in self.state}))
        chosen = {
            path: value
            for path, value in offered.items()
            if fnmatchcase(path_name(path), self.pattern)
        }
        if not chosen:
            names = ", ".join([path_name(path) for path in offered][:_NAMES_SHOWN])
            raise UsageError(
                f"init.only is '{self.pattern}', which matches no weights of {self.source}. "
                f"They include: {names or 'none that this can use'}."
            )
        return chosen


def _shape(value: Any) -> Any:
    """Return a leaf's shape. A list of arrays of different shapes is a leaf too."""
    if isinstance(value, list):
        return [_shape(item) for item in value]
    return np.shape(value)
