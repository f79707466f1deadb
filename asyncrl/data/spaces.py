"""Gymnasium spaces as trees of arrays, and as plain data that can be sent and stored."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from gymnasium import spaces

from asyncrl.data.policy_map import PolicyMap
from asyncrl.data.trees import Array, Path, Tree, path_name
from asyncrl.errors import UsageError

Space = spaces.Space[Any]
LeafSpace: TypeAlias = (  # In quotes, since an older Gymnasium's classes take no subscript.
    "spaces.Box | spaces.Discrete[Any] | spaces.MultiDiscrete[Any] | spaces.MultiBinary"
)
NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
"""The spaces of numbers. A value of any other is held as one object."""
MASK = "action_mask"
"""The key of an observation under which policies look for an action mask."""
_POLICY_MAP_KEY = "roster"  # Checkpoints and episode files store the policy map under this name.


@dataclass(frozen=True)
class Spaces:
    """An env's observation and action spaces, with what a run has to know about them.

    Only the two spaces count when these are compared.
    """

    observation: Space
    action: Space
    policy_map: PolicyMap | None = field(default=None, compare=False)
    """If the env has many agents, the policy that the run gave each."""
    bare: "Spaces | None" = field(default=None, compare=False)
    """If the run put wrappers around the env, the spaces within them."""
    time_limit: int | None = field(default=None, compare=False)
    """Given with `bare`: the time limit in the env's spec, which some wrappers read."""
    mask_key: str | None = field(default=None, compare=False)
    """If the run added a mask to the observation, the name under which the env gives it."""
    has_statistics: bool = field(default=False, compare=False)
    """Whether wrappers keep running statistics, as `NormalizeObservation` does."""
    state: Space | None = field(default=None, compare=False)
    """Of one of many agents, that of the env's `state()`, if rows carry it. It is not stored."""

    def describe(self) -> dict[str, Any]:
        """Return the spaces as plain data, which can be sent and stored."""
        description: dict[str, Any] = {
            "observation": _describe(self.observation),
            "action": _describe(self.action),
        }
        if self.bare:
            description["bare"] = self.bare.describe()
        if self.time_limit:
            description["time_limit"] = self.time_limit
        if self.mask_key:
            description["mask_key"] = self.mask_key
        if self.has_statistics:
            description["has_statistics"] = True
        if self.policy_map:
            description[_POLICY_MAP_KEY] = vars(self.policy_map)
        return description

    @classmethod
    def restore(cls, description: dict[str, Any]) -> Self:
        """Rebuild the spaces from what `describe` returned."""
        policy_map = None
        if _POLICY_MAP_KEY in description:
            policy_map = PolicyMap(**description[_POLICY_MAP_KEY])
        return cls(
            observation=_restore(description["observation"]),
            action=_restore(description["action"]),
            policy_map=policy_map,
            bare=cls.restore(description["bare"]) if "bare" in description else None,
            time_limit=description.get("time_limit"),
            mask_key=description.get("mask_key"),
            has_statistics=description.get("has_statistics", False),
        )

    def __str__(self) -> str:
        return f"observations {self.observation} and actions {self.action}"


class Opaque(Space):
    """A placeholder for an env's own class of space, whose code stays with the env."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.name == self.name

    def __repr__(self) -> str:
        return self.name


def leaves(space: Space, path: Path = ()) -> list[tuple[Path, Space]]:
    """List the spaces within `space` that make a column, in order, each with its path."""
    if isinstance(space, spaces.Dict):
        return [leaf for key, part in space.spaces.items() for leaf in leaves(part, (*path, key))]
    if isinstance(space, spaces.Tuple):
        return [leaf for key, part in enumerate(space) for leaf in leaves(part, (*path, key))]
    if isinstance(space, spaces.Space):
        return [(path, space)]
    where = f" at '{path_name(path)}'" if path else ""
    raise UsageError(
        f"the space {space!r}{where} is not supported: it is a {type(space).__module__}."
        f"{type(space).__name__}. Use those of gymnasium.spaces, or subclasses of gymnasium.Space."
    )


def is_numeric(space: Space) -> bool:
    """Say whether `space` is made of numbers alone."""
    return all(isinstance(leaf, NUMERIC) for _, leaf in leaves(space))


def has_mask(observation: Space) -> bool:
    """Say whether an observation holds an action mask where policies look for one."""
    return isinstance(observation, spaces.Dict) and MASK in observation.spaces


def entry_names(space: Space) -> set[str]:
    """Return the name of every part of `space`, at any depth."""
    return {path_name(path[: end + 1]) for path, _ in leaves(space) for end in range(len(path))}


def numeric_leaves(space: Space) -> list[tuple[Path, LeafSpace]]:
    """List the leaves of an action space, and refuse any that a network can't act in."""
    numeric = []
    for path, leaf in leaves(space):
        if not isinstance(leaf, NUMERIC):
            where = f" at '{path_name(path)}'" if path else ""
            raise UsageError(
                f"the action space {leaf!r:.60}{where} is not supported by the built-in networks. "
                "Wrap the env so that its actions are numbers, or use a policy of your own."
            )
        numeric.append((path, leaf))
    return numeric


def are_possible(values: Array, space: Space) -> Array:
    """Say of each number in a column whether the leaf `space` could have it.

    A Box's finite bounds are not held to, since many envs overstep theirs.
    """
    if isinstance(space, spaces.Box):
        return np.asarray(np.isfinite(values) | (values == space.low) | (values == space.high))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return np.asarray((values >= space.start) & (values - space.start < sizes))
    return np.ones(len(values), bool)


def empty_column(space: Space, *shape: int) -> Array:
    """Return a zeroed array for `shape` values of a leaf space.

    Values that are not numbers are held as objects, even text, so that none is cut short.
    """
    if isinstance(space, NUMERIC):
        return np.zeros((*shape, *(space.shape or ())), space.dtype)
    return np.zeros(shape, object)


def assemble(space: Space, values: Iterator[Any]) -> Tree:
    """Build the tree shaped like `space` whose leaves are `values`, in the order of `leaves`."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(part, values) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(part, values) for part in space)
    return next(values)


def _describe(space: Space) -> dict[str, Any]:
    """Return one space as plain data. Of an unknown class, only the name is kept."""
    match space:
        case spaces.Dict():
            return {"type": "Dict", "parts": [[k, _describe(v)] for k, v in space.spaces.items()]}
        case spaces.Tuple():
            return {"type": "Tuple", "parts": [_describe(part) for part in space]}
        case spaces.Box():
            return {"type": "Box", "low": np.asarray(space.low), "high": np.asarray(space.high)}
        case spaces.Discrete():
            return {"type": "Discrete", "n": space.n, "start": space.start}
        case spaces.MultiDiscrete():
            return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": space.n}
        case spaces.Text():
            limits = [space.min_length, space.max_length]
            return {"type": "Text", "limits": limits, "characters": space.characters}
        case spaces.Sequence():
            return {"type": "Sequence", "of": _describe(space.feature_space), "stack": space.stack}
        case spaces.Graph():
            edges = None if space.edge_space is None else _describe(space.edge_space)
            return {"type": "Graph", "nodes": _describe(space.node_space), "edges": edges}
        case spaces.OneOf():
            return {"type": "OneOf", "parts": [_describe(part) for part in space.spaces]}
    return {"type": "Opaque", "name": space.name if type(space) is Opaque else type(space).__name__}


def _restore(description: dict[str, Any]) -> Space:
    """Rebuild one space from what `_describe` returned."""
    match description:
        case {"type": "Dict", "parts": parts}:
            return spaces.Dict([(key, _restore(part)) for key, part in parts])
        case {"type": "Tuple", "parts": parts}:
            return spaces.Tuple(map(_restore, parts))
        case {"type": "Box", "low": low, "high": high}:
            return spaces.Box(low.copy(), high.copy(), low.shape, low.dtype.type)
        case {"type": "Discrete", "n": n, "start": start} if n.dtype == np.int64:
            return spaces.Discrete(n, start=start)
        case {"type": "Discrete", "n": n, "start": start}:  # Only Gymnasium 1.2.2 on makes these.
            return spaces.Discrete(n, start=start, dtype=n.dtype)
        case {"type": "MultiDiscrete", "nvec": nvec, "start": start}:
            return spaces.MultiDiscrete(nvec, nvec.dtype, start=start)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Text", "limits": [shortest, longest], "characters": characters}:
            return spaces.Text(longest, min_length=shortest, charset=characters)
        case {"type": "Sequence", "of": part, "stack": stack}:
            return spaces.Sequence(_restore(part), stack=stack)
        case {"type": "Graph", "nodes": nodes, "edges": edges}:
            return spaces.Graph(_restore(nodes), edges and _restore(edges))
        case {"type": "OneOf", "parts": parts}:
            return spaces.OneOf(map(_restore, parts))
        case {"type": "Opaque", "name": name}:
            return Opaque(name)
    raise ValueError(f"not the description of a space: {description!r}")
