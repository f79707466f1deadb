"""The joint distribution over a whole action space: an independent head for each of its leaves."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import accumulate, compress, pairwise
from operator import add
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from asyncrl.data import AgentSpec
from asyncrl.data.spaces import MASK, NUMERIC, LeafSpace, Space, assemble, leaves, numeric_leaves
from asyncrl.data.trees import Array, Path, Tree, follow, path_name
from asyncrl.errors import UsageError, suggest
from asyncrl.nets import distributions as kinds
from asyncrl.nets.arrays import Values, library, repeat_rows

DISTRIBUTIONS: dict[str, Callable[..., kinds.Distribution]] = {
    "categorical": kinds.Categorical,
    "multi_categorical": kinds.MultiCategorical,
    "bernoulli": kinds.Bernoulli,
    "gaussian": kinds.Gaussian,
    "squashed_gaussian": kinds.SquashedGaussian,
}
_IMPOSSIBLE = -1e8  # Only what is masked has a lower log probability.
_FEW = 32  # An integer Box with at most this many values an entry is treated as discrete.


class ActionHeads:
    """The distribution over a whole action space, made of an independent head for each leaf.

    It has a `Distribution`'s methods, for all heads at once. Their samples lie side by side.

    `overrides` maps a space type (`Box`) or a head's path (`arm/grip`) to a distribution's name. A
    network gives `output_size` logits for each row; the `free_size` log standard deviations are the
    same for every row, and are given apart.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        overrides: Mapping[str, str],
        max_bound: float | None = None,
    ) -> None:
        self._space = action_space
        parts = numeric_leaves(action_space)
        names = [kind.__name__ for kind in NUMERIC] + [path_name(path) for path, _ in parts if path]
        unknown_heads = overrides.keys() - set(names)
        if unknown_heads:
            key = min(unknown_heads)
            raise UsageError(f"unknown head '{key}' in model.distributions. {suggest(key, names)}")
        unknown_names = set(overrides.values()) - DISTRIBUTIONS.keys()
        if unknown_names:
            name = min(unknown_names)
            raise UsageError(f"unknown distribution '{name}'. {suggest(name, DISTRIBUTIONS)}")
        self.heads = [_choose(path, space, overrides, max_bound) for path, space in parts]
        self._outputs = consecutive_spans([head.logit_size - head.free_size for head in self.heads])
        self._free = consecutive_spans([head.free_size for head in self.heads])
        self.samples = consecutive_spans([head.width for head in self.heads])
        self.output_size = self._outputs[-1].stop
        self.free_size = self._free[-1].stop
        self.has_options = any(not head.free_size for head in self.heads)
        self.mask_paths, self.masked = _find_masks(observation_space, parts, self.heads)
        sizes = [head.mask_size * has for head, has in zip(self.heads, self.masked, strict=True)]
        self._masks = consecutive_spans(sizes)

    @classmethod
    def of(cls, spec: AgentSpec) -> Self:
        """Return the heads that an agent's `model` settings ask for."""
        model = spec.model
        return cls(
            spec.observation_space, spec.action_space, model["distributions"], model["max_bound"]
        )

    def mask(self, observation: Tree, count: int) -> Array | None:
        """Return the masks in `count` observations as one matrix, if the env gives any."""
        if not self.mask_paths:
            return None
        parts = [follow(observation, path).reshape(count, -1) for path in self.mask_paths]
        return np.concatenate(parts, axis=1).astype(bool)

    def warn_of_empty(self, mask: Array) -> None:
        """Warn if a row of `mask` leaves a discrete head no option, as a misordered one may."""
        for head, span in zip(self.heads, self._masks, strict=True):
            own = mask[:, span]
            if own.size and isinstance(head, kinds.MultiCategorical) and not own.any(1).all():
                order = _describe_order(numeric_leaves(self._space), self.heads)
                warnings.warn(f"an {MASK} allows nothing, so all is allowed. {order}", stacklevel=1)

    def parameters(
        self, outputs: Values, log_std: Values, mask: Values = None, temperature: float = 1.0
    ) -> list[Any]:
        """Turn a network's outputs, [N, output_size], into a list of each head's parameters."""
        xp, parameters = library(outputs), []
        for head, own, free, masked in zip(
            self.heads, self._outputs, self._free, self._masks, strict=True
        ):
            logits = self._part(outputs, own)
            if head.free_size:
                logits = xp.concatenate([logits, repeat_rows(log_std[free], logits.shape[0])], 1)
            own_mask = mask[:, masked] if masked.stop > masked.start else None
            parameters.append(head.parameters(logits, own_mask, temperature))
        return parameters

    def level(self, observation: Tree, count: int) -> list[Any]:
        """Return parameters that favour no option, among those that the masks allow."""
        zeros = np.zeros((count, self.output_size)), np.zeros(self.free_size)
        return self.parameters(*zeros, self.mask(observation, count))

    def allows(self, observation: Tree, sample: Array) -> bool:
        """Say whether every row of `sample` keeps to its masks."""
        each = zip(self.heads, self.level(observation, len(sample)), self.samples, strict=True)
        return all(
            (head.log_prob(own, sample[:, span]) > _IMPOSSIBLE).all()
            for head, own, span in compress(each, self.masked)
        )

    def sample(self, parameters: list[Any], rng: np.random.Generator) -> Values:
        """Draw a sample from every head, and return them side by side."""
        return _join([h.sample(p, rng) for h, p in zip(self.heads, parameters, strict=True)])

    def mode(self, parameters: list[Any]) -> Values:
        """Return every head's greedy sample, side by side."""
        return _join([h.mode(p) for h, p in zip(self.heads, parameters, strict=True)])

    def log_prob(self, parameters: list[Any], sample: Values) -> Values:
        """Return the joint log probability of each row's sample, [N]."""
        each = zip(self.heads, parameters, self.samples, strict=True)
        return reduce(add, [h.log_prob(p, self._part(sample, span)) for h, p, span in each])

    def entropy(self, parameters: list[Any]) -> Values:
        """Return the sum of the heads' entropies, [N]."""
        return reduce(add, [h.entropy(p) for h, p in zip(self.heads, parameters, strict=True)])

    def to_action(self, sample: Array) -> Tree:
        """Turn samples into the env's actions, nested as its space is."""
        each = zip(self.heads, self.samples, strict=True)
        return assemble(self._space, (head.to_action(sample[:, span]) for head, span in each))

    def from_action(self, action: Tree) -> Array:
        """Return samples that `to_action` turns into `action`."""
        each = zip(self.heads, leaves(self._space), strict=True)
        return np.concatenate([head.from_action(follow(action, p)) for head, (p, _) in each], 1)

    def best(self, parameters: list[Any], count: int) -> tuple[Array, Array]:
        """Return one row's `count` likeliest samples that are allowed, and their probabilities.

        Entries are independent, so the best of all begin with the best of the first few.
        Continuous heads keep their modes, and have no share in the probability.
        """
        options = [head.options(own) for head, own in zip(self.heads, parameters, strict=True)]
        samples, scores = self.mode(parameters), np.zeros(1)
        for own, span in zip(options, self.samples, strict=True):
            for column, log_probs in enumerate(() if own is None else own[0], span.start):
                totals = (scores[:, None] + log_probs).ravel()
                kept = np.argsort(-totals, kind="stable")[:count]
                kept = kept[totals[kept] > _IMPOSSIBLE]
                rows, values = np.divmod(kept, len(log_probs))
                samples, scores = samples[rows], totals[kept]
                samples[:, column] = values
        return samples, np.exp(scores)

    def _part(self, values: Values, span: slice) -> Values:
        return values if len(self.heads) == 1 else values[:, span]


def _choose(
    path: Path, space: LeafSpace, overrides: Mapping[str, str], max_bound: float | None
) -> kinds.Distribution:
    """Build the distribution for one leaf: that which `overrides` names, or else the default."""
    kind = next(kind.__name__ for kind in NUMERIC if isinstance(space, kind))
    name = overrides.get(path_name(path)) or overrides.get(kind) or _default(space)
    try:
        if name in ("gaussian", "squashed_gaussian"):
            return DISTRIBUTIONS[name](space, max_bound)
        return DISTRIBUTIONS[name](space)
    except ValueError as error:
        raise UsageError(
            f"a {name} distribution can't cover the action space {space}: {error}. "
            "Choose another in model.distributions, or change the space."
        ) from None


def _default(space: LeafSpace) -> str:
    if isinstance(space, spaces.Discrete):
        return "categorical"
    if isinstance(space, spaces.MultiBinary) or space.dtype == bool:
        return "bernoulli"
    if isinstance(space, spaces.MultiDiscrete):
        return "multi_categorical"
    few = space.low.dtype.kind != "f" and kinds.whole_numbers(space)[1].max() <= _FEW
    return "multi_categorical" if few else "gaussian"


def _find_masks(
    observation_space: Space, parts: list[tuple[Path, LeafSpace]], heads: list[kinds.Distribution]
) -> tuple[list[Path], list[bool]]:
    """Return the masks' paths in an observation, in the heads' order, and which heads have one."""
    masks = [
        (p, math.prod(s.shape or ())) for p, s in leaves(observation_space) if p[:1] == (MASK,)
    ]
    if not masks:
        return [], [False] * len(heads)
    owned = [[m for m in masks if m[0][1 : 1 + len(path)] == path] for path, _ in parts]
    sizes = [sum(size for _, size in own) for own in owned]
    wanted = [head.mask_size for head in heads]
    if sum(map(len, owned)) == len(masks):
        if all(size in (0, want) for size, want in zip(sizes, wanted, strict=True)):
            return [path for own in owned for path, _ in own], [size > 0 for size in sizes]
    elif len(masks) == 1 and masks[0] == ((MASK,), sum(wanted)):
        return [(MASK,)], [size > 0 for size in wanted]
    raise UsageError(
        f"the observation's {MASK} has {sum(size for _, size in masks)} entries that don't match "
        f"the action space's {sum(wanted)} options. Give one flat mask with an entry per option, "
        "or a mask for each discrete head, nested as the actions are, after any wrappers. "
        + _describe_order(parts, heads)
    )


def _describe_order(parts: list[tuple[Path, LeafSpace]], heads: list[kinds.Distribution]) -> str:
    sizes = [(path, head.mask_size) for (path, _), head in zip(parts, heads, strict=True)]
    order = ", ".join(
        f"{size} for {path_name(path) or 'the action'}" for path, size in sizes if size
    )
    return f"A flat mask's entries are, in order: {order or 'none'}."


def consecutive_spans(sizes: list[int]) -> list[slice]:
    """Return consecutive slices of those sizes."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _join(parts: list[Values]) -> Values:
    return parts[0] if len(parts) == 1 else library(parts[0]).concatenate(parts, 1)
