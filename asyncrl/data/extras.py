"""Keep the columns that store a policy's extras able to hold what it returns."""

from typing import Any

import numpy as np

from asyncrl.data.trees import Tree, tree_leaves, tree_map
from asyncrl.errors import UsageError


def make_room_for(extras: dict[str, Tree], columns: dict[str, Any]) -> None:
    """Widen the dtypes of `columns`, which have two leading axes, so that no value is cut."""
    if extras.keys() != columns.keys():
        raise UsageError(
            f"act returned the extras {list(extras)}, but earlier {list(columns)}. "
            "Return the same ones each time."
        )
    for name, value in extras.items():
        column = columns[name]
        is_array = type(value) is type(column) is np.ndarray
        if is_array and value.dtype is column.dtype and value.shape[1:] == column.shape[2:]:
            continue
        shapes = [leaf.shape[1:] for _, leaf in tree_leaves(value)]
        if shapes != (before := [leaf.shape[2:] for _, leaf in tree_leaves(column)]):
            raise UsageError(
                f"act returned the extra '{name}' with shapes {shapes} for each row, but earlier "
                f"{before}. Pad it to one size, or return an array of objects."
            )
        columns[name] = tree_map(
            lambda c, v: c.astype(np.result_type(c, v), copy=False), column, value
        )
