"""A built-in policy's greedy `act`, from observation to action, as one torch module."""

from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.data.spaces import NUMERIC, Spaces, assemble, leaves
from asyncrl.data.trees import Path, path_name
from asyncrl.errors import UsageError
from asyncrl.nets.distributions import Gaussian, SquashedGaussian
from asyncrl.nets.features import CLIP, MEAN, SCALE
from asyncrl.nets.heads import ActionHeads
from asyncrl.nets.layers import Layers
from asyncrl.nets.memory import memory_cell
from asyncrl.nets.policy import DensePolicy
from asyncrl.nets.tensors import torch_type
from asyncrl.nets.value_policies import GreedyPolicy, NoisyPolicy

Known = DensePolicy | GreedyPolicy | NoisyPolicy


class PolicyGraph(nn.Module):
    """A policy's greedy action as a torch module, which can be exported.

    It takes a tensor for each of `paths`, and gives one for each head. A memory comes last.
    """

    def __init__(self, policy: Known, spaces: Spaces) -> None:
        super().__init__()
        if policy.learner:
            raise UsageError(
                "this policy acts with a network that its algorithm's subclass made, which can't "
                "be exported. Use serve, or open_deployment."
            )
        self._policy, self._space = policy, spaces.observation
        self._cell = memory_cell(policy.model)
        self._weights = {name: torch.tensor(array) for name, array in policy.weights.items()}
        self.encoder = policy.encoder and policy.encoder.module
        self._heads: ActionHeads | None = None
        if not isinstance(policy, NoisyPolicy):
            self._heads = (
                policy.heads if isinstance(policy, DensePolicy) else policy.discrete_head.heads
            )
        read = [path for path, _ in policy.features.flat] + policy.features.encoded_paths
        read += self._heads.mask_paths if self._heads else []
        self.paths = [path for path, _ in leaves(spaces.observation) if path in read]
        for path, leaf in leaves(spaces.observation):
            if path in read and not isinstance(leaf, NUMERIC):
                raise UsageError(
                    f"the observation '{path_name(path)}' is not numbers, which is all that an "
                    "exported graph can take. Use serve, or open_deployment."
                )

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return each head's greedy action, and then the next memory if there is one."""
        entries = dict(zip(self.paths, inputs, strict=False))
        layers = Layers(self._policy.model, self._weights)
        outputs, state = layers(self._features(entries), inputs[-1] if self._cell else ())
        actions = self._actions(outputs, entries)
        return (*actions, state) if self._cell else tuple(actions)

    def _features(self, entries: dict[Path, Tensor]) -> Tensor:
        features, weights, parts = self._policy.features, self._weights, []
        dtype = torch_type(features.dtype)
        for path, one_hot in features.flat:
            values = _rows(entries[path])
            if one_hot is not None:
                hot = values.long() + torch.tensor(one_hot[0])
                values = torch.zeros(values.shape[0], one_hot[1]).scatter(1, hot, 1.0)
            parts.append(values.to(dtype))
        if parts and MEAN in weights:
            mean, scale = (weights[name][: features.size] for name in (MEAN, SCALE))
            standard = (torch.cat(parts, 1) - mean) * scale
            parts = [standard.clamp(-CLIP, CLIP)]
        if self.encoder is not None:
            whole = assemble(self._space, (entries.get(path) for path, _ in leaves(self._space)))
            parts.append(self.encoder(features.encoded(whole, weights)))
        return torch.cat([part.float() for part in parts], 1)

    def _actions(self, outputs: Tensor, entries: dict[Path, Tensor]) -> list[Tensor]:
        if (heads := self._heads) is None:
            assert isinstance(self._policy, NoisyPolicy)
            scales = self._policy.continuous_head.scales
            widths = [scale.width for scale in scales]
            return list(map(_to_action, scales, outputs[:, : sum(widths)].split(widths, 1)))
        masks = [_rows(entries[path]).bool() for path in heads.mask_paths]
        outputs, mask = outputs[:, : heads.output_size], torch.cat(masks, 1) if masks else None
        if mask is not None and isinstance(self._policy, GreedyPolicy):
            mask = mask | ~mask.any(1, keepdim=True)
        sample = heads.mode(heads.parameters(outputs, self._weights.get("log_std"), mask))
        return [
            _to_action(h, sample[:, s]) for h, s in zip(heads.heads, heads.samples, strict=True)
        ]


def _to_action(head: Any, sample: Tensor) -> Tensor:
    """As the distribution's own `to_action`."""
    if isinstance(head, Gaussian):
        unit = sample.tanh() if isinstance(head, SquashedGaussian) else sample
        centre, scale, low, high = map(torch.tensor, (head.centre, head.scale, head.low, head.high))
        action = torch.minimum(torch.maximum(centre + scale * unit.double(), low), high)
        action = action if head.space.low.dtype.kind == "f" else action.round()
    else:
        action = sample.long() + torch.tensor(head.start)
    return action.to(torch_type(head.space.dtype)).reshape(-1, *head.space.shape)


def _rows(values: Tensor) -> Tensor:
    return values.flatten(1) if values.ndim > 1 else values[:, None]
