"""A tree is an array, or dicts and tuples of trees. Nested observations and actions are trees."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tree: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each leaf of `tree` and the matching leaves of `others`."""
    if type(tree) is dict:
        if not others:
            return {key: tree_map(function, part) for key, part in tree.items()}
        return {key: tree_map(function, tree[key], *(o[key] for o in others)) for key in tree}
    if type(tree) is tuple:
        return tuple(tree_map(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def tree_leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with its path."""
    if type(tree) in (dict, tuple):
        for key in tree if type(tree) is dict else range(len(tree)):
            yield from tree_leaves(tree[key], (*path, key))
    else:
        yield path, tree


def tree_get(columns: Tree, index: Any) -> Any:
    """Index each leaf."""
    if type(columns) is np.ndarray:
        return columns[index]
    return tree_map(lambda column: column[index], columns)


def tree_put(columns: Tree, index: Any, values: Tree) -> None:
    """Assign to `index` of each leaf the matching leaf of `values`."""
    if type(columns) is np.ndarray:
        columns[index] = values
    else:
        for key in columns if type(columns) is dict else range(len(columns)):
            part = columns[key]
            if type(part) is np.ndarray:  # A call for each leaf would take as long as its copy.
                part[index] = values[key]
            elif part:
                tree_put(part, index, values[key])


def as_array(value: Any) -> Array:
    """Take a list or a torch tensor as an array, and text as objects, which cuts none short."""
    if type(value) is np.ndarray and value.dtype.kind != "U":
        return value
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        is_bfloat16 = str(value.dtype) == "torch.bfloat16"  # NumPy has no such dtype.
        return np.asarray((value.float() if is_bfloat16 else value).numpy())
    if isinstance(value, list | tuple) and value and isinstance(value[0], str):
        return np.array(value, object)
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def as_arrays(tree: Tree) -> Tree:
    """Apply `as_array` to each leaf, in fewer calls than `tree_map` would make."""
    if type(tree) is dict:
        return {key: as_arrays(part) for key, part in tree.items()} if tree else {}
    if type(tree) is tuple:
        return tuple(map(as_arrays, tree))
    return as_array(tree)


def is_on_gpu(value: Any) -> bool:
    """Say whether `value` is a torch tensor that the host must wait for."""
    return not getattr(value, "is_cpu", True)


def fetch(values: Sequence[Any]) -> list[Any]:
    """Return `values`, with each tensor that is on a GPU as an array.

    All those of one dtype come in one transfer, so that the host waits only once.
    """
    fetched = list(values)
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, value in enumerate(values):
        if is_on_gpu(value):
            groups[value.device, value.dtype].append(index)
    for indices in groups.values():
        joined = sys.modules["torch"].cat([values[index].reshape(-1) for index in indices])
        flat = as_array(joined)
        start = 0
        for index in indices:
            stop = start + values[index].numel()
            fetched[index] = flat[start:stop].reshape(values[index].shape)
            start = stop
    return fetched


def follow(tree: Tree, path: Path) -> Tree:
    """Return the part of `tree` that the keys in `path` lead to."""
    for key in path:
        tree = tree[key]
    return tree


def path_name(path: Path) -> str:
    """Name a place in a tree as settings and errors do: `arm/grip`."""
    return "/".join(map(str, path))


def is_within(path: Path, names: Collection[str]) -> bool:
    """Say whether a place in a tree, or any part that holds it, has one of these `path_name`s."""
    return any(path_name(path[: end + 1]) in names for end in range(len(path)))
