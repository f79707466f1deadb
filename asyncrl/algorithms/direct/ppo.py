"""`PPO.loss` and its gradient in NumPy, for dense layers and one categorical or Gaussian head.

Values are [features, N].
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from asyncrl.data.trees import Array
from asyncrl.nets.actor_critic import ActorCritic
from asyncrl.nets.dense import are_plain, is_unchanged
from asyncrl.nets.distributions import FORBIDDEN, Categorical, Gaussian
from asyncrl.nets.heads import ActionHeads
from asyncrl.nets.stack import Gradients, Stack, add, suits_numpy

_CACHED = 1 << 17  # Numbers in a layer's output, so that a pass stays in the CPU's own cache.
_SMALL = 1 << 15  # Parameters.
_METRICS = "policy_loss", "value_loss", "entropy", "kl", "clipped"

Backward = Callable[[Array, float, Gradients], Array]
"""From the slopes for each log probability and for entropy, to the gradient of the outputs."""


class DirectPPO:
    """Computes PPO's loss and gradient without autograd, sharing the network's memory.

    `columns` are rows' features, samples and masks; then log_prob, advantage and target.
    """

    def __init__(self, network: ActorCritic) -> None:
        def stack(*layers: Any, activate_last: bool = False) -> Stack:
            return Stack.of(layers, network.activation, activate_last=activate_last)

        self._network, [self._head] = network, network.heads.heads
        if network.critic is None:
            self._trunk = stack(*network.actor, activate_last=True)
            self._actor, self._critic = stack(network.action), stack(network.value)
        else:
            self._trunk, self._actor = stack(), stack(*network.actor, network.action)
            self._critic = stack(*network.critic, network.value)
        self._has_trunk = network.critic is None and len(network.actor) > 0
        self._score = self._gaussian if self._head.free_size else self._categorical
        widest = max(len(parameter) for parameter in network.parameters())
        self._at_once = max(_CACHED // widest, 512)

    @classmethod
    def of(cls, network: Any) -> Self | None:
        """Return one for `network`, or None if that is not a network which it can run."""
        if not is_unchanged(network, ActorCritic) or network.encoder or network.memory:
            return None
        layers = [*network.actor, *(network.critic or ()), network.action, network.value]
        kinds = [type(head) for head in network.heads.heads]
        is_known = type(network.heads) is ActionHeads and kinds in ([Categorical], [Gaussian])
        is_small = sum(parameter.numel() for parameter in network.parameters()) <= _SMALL
        suits = is_known and are_plain(layers) and suits_numpy(network.log_std, is_small=is_small)
        return cls(network) if suits else None

    def evaluate(self, *columns: Array | None) -> Array:
        """Return each row's log probability and value."""
        results = []
        for x, sample, mask in self._blocks(columns):
            hidden = self._trunk.forward(x.T)[-1]
            log_prob = self._score(self._actor.forward(hidden)[-1], sample.T, mask)[0]
            results.append([log_prob, self._critic.forward(hidden)[-1][0]])
        return np.concatenate(results, 1)

    def loss(
        self, columns: list[Any], clip: float, bonus: float, value_weight: float
    ) -> tuple[Gradients, dict[str, float]]:
        """Return the gradients of PPO's loss, and its metrics, with the loss among them."""
        gradients: Gradients = {}
        sums, share = np.zeros(len(_METRICS)), 1 / len(columns[0])
        for x, sample, mask, old_log_prob, advantage, target in self._blocks(columns):
            trunk = self._trunk.forward(x.T)
            actor, critic = self._actor.forward(trunk[-1]), self._critic.forward(trunk[-1])
            log_prob, entropy, backward = self._score(actor[-1], sample.T, mask)

            ratio = np.exp(log_ratio := log_prob - old_log_prob)
            clipped = np.minimum(np.maximum(ratio, 1 - clip), 1 + clip)
            gain = np.minimum(free := ratio * advantage, clipped * advantage)
            error = critic[-1] - target
            divergence, clips = ratio - log_ratio - 1, np.count_nonzero(ratio != clipped)
            sums += np.array([-gain.sum(), np.vdot(error, error), entropy, divergence.sum(), clips])

            # Where clipping binds, the gain doesn't depend on the ratio.
            of_outputs = backward(-share * gain * (gain == free), -share * bonus, gradients)
            of_value, deeper = 2 * value_weight * share * error, self._has_trunk
            of_hidden = self._actor.backward(actor, of_outputs, gradients, of_input=deeper)
            of_critic = self._critic.backward(critic, of_value, gradients, of_input=deeper)
            if deeper:
                of_hidden += of_critic
                self._trunk.backward(trunk, of_hidden, gradients)
        means = dict(zip(_METRICS, (sums * share).tolist(), strict=True))
        loss = means["policy_loss"] + value_weight * means["value_loss"] - bonus * means["entropy"]
        return gradients, means | {"loss": loss}

    def _blocks(self, columns: Any) -> Iterator[list[Any]]:
        count = len(columns[0])
        size = math.ceil(count / max(round(count / self._at_once), 1))
        for start in range(0, count, size):
            yield [None if x is None else x[start : start + size] for x in columns]

    def _categorical(
        self, outputs: Array, sample: Array, mask: Array | None
    ) -> tuple[Array, float, Backward]:
        """Return the log probabilities, the sum of the entropies, and the way back."""
        temperature = self._network.temperature
        logits = outputs / temperature
        if mask is not None:
            logits = np.where(mask.T, logits, FORBIDDEN)
        logits -= logits.max(0)
        chances = np.exp(logits)
        chances /= (total := chances.sum(0))
        logits -= np.log(total)
        taken = np.arange(len(logits), dtype=np.float32)[:, None] == sample

        def backward(of_log_prob: Array, of_entropy: float, into: Gradients) -> Array:
            gradient: Array = (taken - chances) * (of_log_prob / temperature)
            if of_entropy:
                surprise = logits - (chances * logits).sum(0)
                gradient -= (of_entropy / temperature) * chances * surprise
            return gradient if mask is None else gradient * mask.T

        return (logits * taken).sum(0), -float(np.vdot(chances, logits)), backward

    def _gaussian(self, mean: Array, sample: Array, mask: None) -> tuple[Array, float, Backward]:
        network, (width, count) = self._network, mean.shape
        assert isinstance(self._head, Gaussian)
        log_std = network.log_std.detach().numpy() + math.log(network.temperature)
        precision = np.exp(-log_std)[:, None]
        squares = np.square(distance := (sample - mean) * precision)
        spread = float(log_std.sum()) + self._head.constant

        def backward(of_log_prob: Array, of_entropy: float, into: Gradients) -> Array:
            add(into, network.log_std, np.dot(squares - 1, of_log_prob) + of_entropy * count)
            return np.asarray(distance * precision * of_log_prob)

        return -0.5 * squares.sum(0) - spread, count * (spread + 0.5 * width), backward
