"""Estimates of return and advantage, as pure functions of [T, B] arrays."""

import numpy as np

from asyncrl.data.trees import Array

_LEAST_FITTED_GAMMA = 0.95


def fit_gamma(gamma: float, steps_per_truncation: int) -> float:
    """Return `gamma`, lowered so that values look no further ahead than a time limit.

    An episode's last observation is bootstrapped from, but never trained on. If much of each value
    comes from there, the network's own extrapolation feeds on itself.
    """
    fitted = max(1 - 1 / steps_per_truncation, _LEAST_FITTED_GAMMA)
    return fitted if fitted < gamma < 1 else gamma


def generalized_advantages(
    reward: Array, value: Array, is_terminal: Array, stepped: Array, gamma: float, lam: float
) -> Array:
    """Return GAE (Schulman et al., 2016) for each action, [T, B].

    `value` is [T + 1, B]. `reward[t]` and `is_terminal[t]` are what action t led to, and
    `stepped[t]` says whether it was carried out. Where it was not, the episode had ended or was
    cut off: the advantage there is zero, so nothing crosses a reset. A time limit is not terminal,
    so the step before it bootstraps from the final observation's value.
    """
    errors = _td_errors(reward, value, is_terminal, stepped, gamma)
    carry = gamma * lam * stepped
    for t in reversed(range(len(errors) - 1)):
        errors[t] += carry[t] * errors[t + 1]
    return errors


def vtrace(
    reward: Array,
    value: Array,
    is_terminal: Array,
    stepped: Array,
    log_ratio: Array,
    gamma: float,
    lam: float = 1.0,
    max_rho: float = 1.0,
    max_c: float = 1.0,
) -> tuple[Array, Array, Array]:
    """Return V-trace's value targets, advantages and clipped ratios (Espeholt et al., 2018).

    `log_ratio` is of the policy that learns to the one that acted; the rest is as for GAE, which
    this equals where that is zero. The policy's gradient is to weigh each advantage by its ratio.
    """
    rho, c = (np.exp(np.minimum(log_ratio, np.log(most))) for most in (max_rho, max_c))
    errors = _td_errors(reward, value, is_terminal, stepped, gamma)
    carry, corrections = gamma * lam * stepped, np.zeros(value.shape)
    for t in reversed(range(len(errors))):
        corrections[t] = rho[t] * errors[t] + carry[t] * c[t] * corrections[t + 1]
    return value[:-1] + corrections[:-1], errors + carry * corrections[1:], rho


def _td_errors(
    reward: Array, value: Array, is_terminal: Array, stepped: Array, gamma: float
) -> Array:
    return np.where(stepped, reward + gamma * ~is_terminal * value[1:] - value[:-1], 0.0)
