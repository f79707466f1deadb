"""`SAC.update` with gradients in NumPy, for dense layers alone. Values are [features, N]."""

import math
import weakref
from typing import Any

import numpy as np

from asyncrl.data import Transitions
from asyncrl.data.trees import Array
from asyncrl.nets.stack import Gradients, Stack
from asyncrl.nets.value_policies import LOG_STD_RANGE


class DirectSAC:
    """Updates a SAC learner without autograd, sharing its networks' memory."""

    def __init__(self, sac: Any) -> None:
        self._sac = weakref.proxy(sac)
        self._actor: Stack = sac.actor.stack()
        self._critics: Stack = sac.critics.stack()
        self._target: Stack = sac.targets["critics"].network.stack()

    def update(self, batch: Transitions, lr: float, alpha: float) -> dict[str, Any] | None:
        """Do what `SAC.update` does, and return the same metrics."""
        sac, count = self._sac, len(batch.keys)
        obs, next_obs = (
            sac.inputs(x, count).T for x in (batch.observation, batch.next_observation)
        )

        next_action, next_log_prob, _ = self._rsample(self._actor.forward(next_obs))
        next_value = self._target.forward(np.concatenate([next_obs, next_action]))[-1].min(0)
        target = batch.reward + batch.discount * (next_value - alpha * next_log_prob)
        critics = self._critics.forward(np.concatenate([obs, batch.extras["unit"].T]))
        errors = critics[-1] - target.astype(np.float32)
        weighted = errors * (batch.weight / errors.size).astype(np.float32)
        self._critics.backward(critics, 2 * weighted, gradients := Gradients())
        loss = float(np.vdot(weighted, errors))
        if not math.isfinite(sac.optimizers["critics"].step_along(loss, gradients, lr)):
            return None
        sac.targets["critics"].polyak_update(sac.settings.tau)

        action, log_prob, noise = self._rsample(actor := self._actor.forward(obs))
        critics = self._critics.forward(np.concatenate([obs, action]))
        entropy, value = -float(log_prob.mean()), float(critics[-1].min(0).mean())
        is_lowest = np.arange(len(errors))[:, None, None] == critics[-1].argmin(0)
        of_inputs = self._critics.backward(
            critics, -is_lowest.astype(np.float32), None, of_input=True
        )
        # The log probability's slope is twice the action for the sample, and -1 for log_std.
        of_sample = of_inputs[:, len(obs) :].sum(0) * (1 - action**2) + 2 * alpha * action
        log_std = actor[-1][0, len(action) :]
        of_log_std = (of_sample * noise - alpha) * (log_std == log_std.clip(*LOG_STD_RANGE))
        of_outputs = np.concatenate([of_sample, of_log_std])[None] / count
        self._actor.backward(actor, of_outputs, gradients := Gradients())
        sac.optimizers["actor"].step_along(actor_loss := -value - alpha * entropy, gradients, lr)
        surplus = np.array(entropy - sac.target_entropy, np.float32)
        sac.optimizers["temperature"].step_along(entropy, {sac.log_alpha: surplus}, lr)

        metrics = {"loss": loss, "actor_loss": actor_loss, "value": value, "entropy": entropy}
        return metrics | {"priorities": sac.tensor(np.abs(errors).mean((0, 1)))}

    def _rsample(self, actor: list[Array]) -> tuple[Array, Array, Array]:
        """Return actions, their log probabilities, and the noise that was added to the means."""
        sac, distribution = self._sac, self._sac.continuous_head.distribution
        mean, log_std = distribution.parameters(actor[-1][0].T)
        parameters = mean, log_std.clip(*LOG_STD_RANGE)
        sample = distribution.sample(parameters, sac.data_parallel.noise(sac.rng))
        return np.tanh(sample).T, distribution.log_prob(parameters, sample), (sample - mean).T
