"""The acting network of a built-in policy on a GPU: its encoder, memory and dense layers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from asyncrl.data import AgentSpec
from asyncrl.data.trees import Array, Tree
from asyncrl.nets.encoders import Encoder
from asyncrl.nets.layers import Layers
from asyncrl.nets.tensors import set_up_gpu, to_arrays, to_tensors

_BEFORE_THE_LEARNER = -1  # A stream's priority.


class GpuLayers:
    """Runs `Layers` and an encoder on a GPU, with one upload and one download for a call.

    It has a stream of its own, so that envs don't wait behind a learner's queued updates.
    """

    def __init__(self, spec: AgentSpec, device: torch.device, encoder: Encoder | None) -> None:
        set_up_gpu(deterministic=spec.deterministic)
        self._model = spec.model
        self._device = device
        self._encoder = encoder
        self._stream = torch.cuda.Stream(device, priority=_BEFORE_THE_LEARNER)
        self._stream.wait_stream(torch.cuda.current_stream(device))

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Upload the weights."""
        own = {name: array for name, array in weights.items() if name.startswith(Layers.PREFIXES)}
        with torch.cuda.stream(self._stream):
            self._layers = Layers(self._model, to_tensors(own, self._device))
            if self._encoder:
                self._encoder.set_weights(weights)

    def __call__(self, features: Array, encoded: Tree, state: Tree) -> tuple[Array, Tree]:
        """Return the outputs, and the next state of the memory."""
        with torch.cuda.stream(self._stream), torch.no_grad():
            arrays = to_arrays(self._run(*to_tensors((features, encoded, state), self._device)))
        return arrays["outputs"], arrays.get("state", state)

    def _run(self, x: Tensor, encoded: Tree, state: Tree) -> dict[str, Tensor]:
        if self._encoder:
            x = torch.cat([x, self._encoder(encoded)], 1)
        outputs, state = self._layers(x, state)
        if isinstance(state, Tensor):
            return {"outputs": outputs, "state": state}
        return {"outputs": outputs}
