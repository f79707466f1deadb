"""Encoders, which turn what can't just be flattened into features: `Images`, or the user's own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.data.spaces import Opaque, Space, leaves
from asyncrl.data.trees import Array, Tree, tree_leaves
from asyncrl.envs.validation import example
from asyncrl.errors import UsageError
from asyncrl.nets.images import Images
from asyncrl.nets.modules import is_unchanged
from asyncrl.nets.tensors import to_numpy, to_tensors

PREFIX = "encoder."


class Encoder(nn.Module):
    """Runs the built-in CNNs or the user's encoder on the observation's entries that need it.

    It takes entries of `space`, [N, ...], as tensors or arrays, and gives [N, size].

    A user's encoder is in `train()` mode while gradients are taken, and otherwise in `eval()`.
    """

    def __init__(self, space: Space, model: Mapping[str, Any], seed: int) -> None:
        super().__init__()
        self.device = torch.device("cpu")
        self._space, self._model, self._seed = space, model, seed
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            has_own = model["encoder"] is not None
            self.module = _build_own(space, model) if has_own else Images(space, model)
            # A part that its author put in `eval()` mode, such as a frozen backbone, stays so.
            trains = has_own and model["encoder_training"]
            self._training_parts = [m for m in self.module.modules() if trains and m.training]
            self._rnns = [m for m in self.module.modules() if isinstance(m, nn.RNNBase)]
            self._random_state = torch.get_rng_state()
            self.eval()
            self.size = self._measure(space)
        self._outline = _outline(self.module)

    def forward(self, observation: Tree) -> Any:
        """Return the features, [N, size], of the entries that the encoder reads."""
        count = len(next(tree_leaves(observation))[1])
        # BatchNorm can't take statistics of one row.
        is_training = self._training_parts and torch.is_grad_enabled() and count > 1
        with self._training() if is_training else nullcontext(), self._differentiable_rnns():
            features = self.module(to_tensors(observation, self.device))
        return features.float() if isinstance(features, Tensor) else features

    def check_copies(self) -> "Encoder":
        """Refuse an encoder of which a copy, given its weights, would still be another."""
        if self._model["encoder"] is not None and not _has_opaque(self._space):
            copy, sample = Encoder(self._space, self._model, self._seed + 1), example(self._space)
            copy.load_state_dict(self.state_dict())
            if not np.allclose(copy.infer(sample), self.infer(sample), atol=1e-5, equal_nan=True):
                raise UsageError(
                    f"two copies of the encoder {type(self.module).__name__} differ, though they "
                    "have one state_dict. Keep random tensors with register_buffer, and draw none "
                    "in forward."
                )
        return self

    def is_as_built(self) -> bool:
        """Say whether another built from the same settings would compute alike."""
        return is_unchanged(self, Encoder) and _outline(self.module) == self._outline

    def move_to(self, device: torch.device) -> "Encoder":
        """Move the weights to `device`, where inputs then go too, and return the encoder."""
        self.device = device
        return self.to(device)

    def policy_tensors(self) -> dict[str, Tensor]:
        """Return the weights, by the names that `set_weights` reads."""
        return self.state_dict(prefix=PREFIX)

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Take up those that `policy_tensors` named, from among any others."""
        self.load_state_dict({n: torch.tensor(weights[PREFIX + n]) for n in self.state_dict()})

    @torch.no_grad()
    def infer(self, observation: Tree) -> Array:
        """Return the features in NumPy, without gradients."""
        return to_numpy(self(observation))

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Switch to `train()` mode. Dropout draws from the encoder's own, seeded generator."""
        gpus = [self.device.index] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.set_rng_state(self._random_state)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(int(torch.randint(1 << 62, ())))
            for part in self._training_parts:
                part.training = True
            try:
                yield
            finally:
                self.eval()
                self._random_state = torch.get_rng_state()

    @contextmanager
    def _differentiable_rnns(self) -> Iterator[None]:
        """Run an RNN that is in `eval()` mode in `train()` mode, without dropout.

        That computes the same, and cuDNN has a backward pass only for `train()` mode.
        """
        needs_gradient = torch.is_grad_enabled()
        dropouts = {rnn: rnn.dropout for rnn in self._rnns if needs_gradient and not rnn.training}
        for rnn in dropouts:
            rnn.training = True
            rnn.dropout = 0.0
        try:
            yield
        finally:
            for rnn, dropout in dropouts.items():
                rnn.training = False
                rnn.dropout = dropout

    def _measure(self, space: Space) -> int:
        """Return how many features the module gives, by trying it on an example if possible."""
        kind = type(self.module).__name__
        if _has_opaque(space):
            if not isinstance(size := getattr(self.module, "size", None), int):
                raise UsageError(
                    f"the encoder {kind} can't be tried on a sample of an env's own class of "
                    "space. Give it an attribute `size`: how many features it returns."
                )
            return size
        features = self(example(space))
        if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == 1):
            got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise UsageError(
                f"the encoder {kind} returned {got} for 1 observation. Return a tensor of "
                "[observations, features]."
            )
        return features.shape[1]


def _outline(module: nn.Module) -> list[tuple[int, bool]]:
    """Identify each part of `module`, so that one which is replaced or patched is noticed."""
    return [(id(part), is_unchanged(part, type(part))) for part in module.modules()]


def _has_opaque(space: Space) -> bool:
    return any(isinstance(leaf, Opaque) for _, leaf in leaves(space))


def _build_own(space: Space, model: Mapping[str, Any]) -> nn.Module:
    try:
        module = model["encoder"](space, **model["encoder_config"])
    except TypeError as error:
        raise UsageError(
            f"model.encoder can't be called with the space and model.encoder_config: {error}."
        ) from error
    if not isinstance(module, nn.Module):
        raise UsageError(f"model.encoder gave a {type(module).__name__}. Give a torch.nn.Module.")
    return module
