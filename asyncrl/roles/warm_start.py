"""Start a learner from weights that another run saved."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from asyncrl.data.trees import path_name, tree_leaves, tree_map
from asyncrl.errors import UsageError
from asyncrl.wire import message

_NAMES_SHOWN = 20


@message
class WarmStart:
    """`state` is what that run's learner saved. A weight's name is its path within that."""

    source: str
    state: dict[str, Any]
    pattern: str

    def apply(self, own: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
        """Return a fresh learner's state, with the matching weights under `keys` replaced."""
        lent = dict(tree_leaves({key: self.state[key] for key in keys if key in self.state}))
        chosen = {path: x for path, x in lent.items() if fnmatchcase(path_name(path), self.pattern)}
        if not chosen:
            names = ", ".join(list(map(path_name, lent))[:_NAMES_SHOWN]) or "none that this can use"
            raise UsageError(
                f"init.only is '{self.pattern}', which matches no weights of {self.source}. "
                f"They include: {names}."
            )
        fresh = dict(tree_leaves(own))
        for path, value in chosen.items():
            if path not in fresh or _shape(fresh[path]) != _shape(value):
                here = f"has shape {_shape(fresh[path])}" if path in fresh else "is missing"
                raise UsageError(
                    f"'{path_name(path)}' has shape {_shape(value)} in {self.source}, but {here} "
                    "here. Use the same algorithm and model, or leave it out with init.only."
                )
        values = iter((fresh | chosen).values())
        return dict(tree_map(lambda _: next(values), own))


def _shape(value: Any) -> Any:
    """A list of arrays of different shapes is a leaf too."""
    return [_shape(part) for part in value] if isinstance(value, list) else np.shape(value)
