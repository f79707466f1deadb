"""A network with a policy head and a value head, which share its encoder and its memory."""

import math
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.data import AgentSpec
from asyncrl.data.trees import Array
from asyncrl.nets.dense import are_plain, choose_engine, dense
from asyncrl.nets.encoders import Encoder
from asyncrl.nets.features import Features
from asyncrl.nets.heads import ActionHeads
from asyncrl.nets.images import Images
from asyncrl.nets.memory import memory_cell
from asyncrl.nets.modules import is_unchanged
from asyncrl.nets.observed import Observed
from asyncrl.nets.recurrent import Memory
from asyncrl.nets.tensors import choose_device, to_arrays


class ActorCritic(nn.Module):
    """Maps observations to the parameters of `heads` and to values. `DensePolicy` acts for it.

    The dense layers read the features, the encoder's, and the output of a memory of both. The
    value's also read `privileged_size` features more, and have any widths in `critic_hidden`.
    """

    def __init__(
        self,
        spec: AgentSpec,
        features: Features,
        heads: ActionHeads,
        privileged_size: int = 0,
        critic_hidden: list[int] | None = None,
    ) -> None:
        super().__init__()
        model, generator = spec.model, torch.Generator().manual_seed(spec.seed)

        def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
            layer = nn.Linear(inputs, outputs)
            nn.init.orthogonal_(layer.weight, gain, generator)
            nn.init.zeros_(layer.bias)
            return layer

        def trunk(sizes: list[int]) -> nn.ModuleList:
            return nn.ModuleList(linear(*pair, gain=math.sqrt(2)) for pair in pairwise(sizes))

        device, space, cell = choose_device(spec.device), features.encoded_space, memory_cell(model)
        self.encoder = None
        if space is not None:
            self.encoder = Encoder(space, model, spec.seed).check_copies().move_to(device)
        inputs = features.size + (self.encoder.size if self.encoder else 0)
        self.engine = choose_engine(spec)
        self.memory = Memory(cell, inputs, generator, self.engine) if cell else None
        sizes = [inputs + (cell.size if cell else 0), *model["hidden"]]
        self.heads = heads
        self.activation = model["activation"]
        self.temperature = model["temperature"]
        is_shared = model["shared"] and not privileged_size and critic_hidden is None
        if critic_hidden is None:
            critic_hidden = model["hidden"]
        critic_sizes = [sizes[0] + privileged_size, *critic_hidden]
        self.actor = trunk(sizes)
        self.critic = None if is_shared else trunk(critic_sizes)
        self.action = linear(sizes[-1], heads.output_size, gain=0.01)
        self.value = linear(critic_sizes[-1], 1, gain=1.0)
        self.log_std = nn.Parameter(torch.full((heads.free_size,), float(model["log_std"])))
        self.to(device)

    def forward(self, observed: Observed) -> tuple[list[Any], Tensor]:
        """Return the action distribution's parameters, and the values, [N]."""
        x = observed.features
        if self.encoder:
            x = torch.cat([x, self.encoder(observed.encoded)], 1)
        if self.memory:
            x = torch.cat([x, self.memory(x, observed.state, observed.is_first)], 1)
            x = x if observed.chosen is None else x.index_select(0, observed.chosen)
        run = partial(
            dense,
            activation=self.activation,
            engine=self.engine,
            has_rounded_inputs=self._has_bfloat16_inputs(observed),
        )
        if self.critic is None:
            hidden = run(x, list(self.actor), activate_last=True)
            outputs = self.action(hidden)
            value = self.value(hidden)
        else:
            outputs = run(x, [*self.actor, self.action])
            value = run(observed.with_privileged(x), [*self.critic, self.value])
        parameters = self.heads.parameters(outputs, self.log_std, observed.mask, self.temperature)
        return parameters, value.view(-1)

    def _has_bfloat16_inputs(self, observed: Observed) -> bool:
        """Say whether all that the dense layers read was computed in bfloat16."""
        images = getattr(self.encoder, "module", None)
        has_others = self.memory is not None or observed.features.shape[1] > 0
        has_others = has_others or observed.privileged is not None
        return isinstance(images, Images) and images.uses_bfloat16 and not has_others

    def acts_in_numpy(self) -> bool:
        """Say whether `policy_weights` is all there is to how it acts."""
        return (
            is_unchanged(self, ActorCritic)
            and type(self.actor) is nn.ModuleList
            and are_plain([*self.actor, self.action])
            and (self.memory is None or is_unchanged(self.memory, Memory))
            and (self.encoder is None or self.encoder.is_as_built())
        )

    def policy_weights(self) -> dict[str, Array]:
        """Return a copy of the weights that acting needs, by the names `DensePolicy` expects."""
        tensors: dict[str, Tensor] = {"log_std": self.log_std}
        for number, layer in enumerate([*self.actor, self.action]):
            tensors |= dict(layer.named_parameters(f"layer{number}"))
        if self.memory:
            tensors |= dict(self.memory.named_parameters("memory"))
        if self.encoder:
            tensors |= self.encoder.policy_tensors()
        return to_arrays(tensors)
