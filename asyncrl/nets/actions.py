"""The action heads of the off-policy algorithms: discrete for DQN, continuous for TD3 and SAC."""

import numpy as np
from gymnasium import spaces

from asyncrl.data import AgentSpec
from asyncrl.data.spaces import Space, assemble, numeric_leaves
from asyncrl.data.trees import Array, Tree, follow
from asyncrl.errors import UsageError
from asyncrl.nets.distributions import Gaussian, SquashedGaussian
from asyncrl.nets.heads import ActionHeads, consecutive_spans


class DiscreteHead:
    """Converts between one Discrete action and its index from 0, and reads its mask."""

    def __init__(self, spec: AgentSpec) -> None:
        (self._path, space), *others = numeric_leaves(spec.action_space)
        if others or not isinstance(space, spaces.Discrete):
            raise UsageError(
                f"DQN has one discrete head, so it can't act in {spec.action_space}. Use a "
                "Discrete space; or sac for a Box, and ppo for any."
            )
        self.size = int(space.n)
        self._space = spec.action_space
        self._start = space.start
        self._dtype = space.dtype
        self.heads = ActionHeads(spec.observation_space, spec.action_space, {})

    def forbidden(self, observation: Tree, count: int) -> Array | None:
        """Return which actions each observation's mask rules out, [N, size], if there is a mask.

        A mask that allows nothing allows everything.
        """
        mask = self.heads.mask(observation, count)
        if mask is None:
            return None
        return ~mask & mask.any(1, keepdims=True)

    def to_action(self, index: Array) -> Tree:
        """Turn indices, [N], into the env's actions."""
        action = (index + self._start).astype(self._dtype, copy=False)
        return assemble(self._space, iter([action])) if self._path else action

    def from_action(self, action: Tree) -> Array:
        """Turn the env's actions into indices, [N]."""
        return np.asarray(follow(action, self._path).astype(np.int64) - self._start)


class ContinuousHead:
    """Treats any nesting of bounded Boxes as one vector whose entries go from -1 to 1."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._leaves = numeric_leaves(space)
        try:
            self.scales = [SquashedGaussian(leaf) for _, leaf in self._leaves]
        except ValueError as error:
            raise UsageError(
                f"this algorithm can't act in {space}, since {error}. Use Boxes with bounds; or "
                "dqn for a Discrete space, and ppo for any."
            ) from None
        self._spans = consecutive_spans([scale.width for scale in self.scales])
        self.size = self._spans[-1].stop
        self.distribution = SquashedGaussian(spaces.Box(-1, 1, (self.size,)))

    def to_action(self, unit: Array) -> Tree:
        """Scale vectors from -1 to 1, [N, size], to the env's actions."""
        boxes = zip(self.scales, [unit[:, span] for span in self._spans], strict=True)
        # `Gaussian`'s method only scales. The subclass's would squash the values a second time.
        return assemble(self._space, (Gaussian.to_action(scale, values) for scale, values in boxes))

    def from_action(self, action: Tree) -> Array:
        """Undo `to_action`."""
        each = zip(self.scales, self._leaves, strict=True)
        parts = [Gaussian.from_action(scale, follow(action, path)) for scale, (path, _) in each]
        return np.concatenate(parts, 1).clip(-1, 1)
