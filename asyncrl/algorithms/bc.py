"""Behavioural cloning (Pomerleau, 1988): make recorded actions likely, with PPO's network.

The envs only show how well the clone plays. What they give is never learned from.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt
from torch import Tensor

from asyncrl.algorithms.on_policy import OnPolicyLearner
from asyncrl.algorithms.settings import OnPolicySettings, Schedule, load_presets, value_at
from asyncrl.data import AgentSpec, Batch
from asyncrl.data.dataset import EpisodeDataset
from asyncrl.data.logged import absolute_source
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array, tree_get, tree_map
from asyncrl.errors import UsageError
from asyncrl.nets.memory import memory_cell
from asyncrl.nets.observed import Observed

_AT_ONCE = 1 << 14


def _absolute(folders: Any) -> Any:
    if isinstance(folders, list | tuple):
        return list(map(absolute_source, folders))
    return None if folders is None else absolute_source(folders)


class BC(OnPolicyLearner):
    """Trains the policy to predict a dataset's actions, which it holds in memory."""

    class Settings(OnPolicySettings):
        dataset: Annotated[str | list[str] | None, BeforeValidator(_absolute)] = None
        """A folder of episodes with the env's spaces, or a list of them."""
        steps: PositiveInt = 100
        """Updates for each batch that the envs play."""
        minibatch: PositiveInt = 256
        """Steps in each update."""
        length: int = Field(64, ge=1, le=1 << 14)
        """With memory, the length of the windows that episodes are cut into."""
        lr: Schedule = 1e-3
        """Adam's step size. It may be a schedule."""
        entropy: Schedule = 0.0
        """The weight of the entropy bonus. It may be a schedule."""
        max_grad_norm: PositiveFloat = 0.5
        """A longer gradient is scaled down to this."""

    presets = load_presets("bc")
    metrics: ClassVar[tuple[str, ...]] = ("loss", "entropy", "grad_norm", "lr")

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        episodes = _read_dataset(self.settings.dataset, spec).episodes
        parts = [(tree_get(e.observations, slice(-1)), e.actions) for e in episodes]
        self._observations, actions = tree_map(lambda *columns: np.concatenate(columns), *parts)
        self._samples = self.heads.from_action(actions)
        for start in range(0, len(self._samples), _AT_ONCE):
            rows = np.arange(start, min(start + _AT_ONCE, len(self._samples)))
            self.measure(tree_get(self._observations, rows), len(rows))
            self._check_masks(rows)
        # With a memory, episodes are cut into windows, each of which begins with none.
        self._cell = memory_cell(spec.model)
        length = min(self.settings.length, max(map(len, episodes))) if self._cell else 1
        ends = np.cumsum([len(episode) for episode in episodes])
        starts = [
            np.arange(end - len(e), end, length) for e, end in zip(episodes, ends, strict=True)
        ]
        self._starts, self._length = np.concatenate(starts), length
        self._ends = np.repeat(ends, list(map(len, starts)))

    def learn(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Take `learn.steps` gradient steps on the dataset. Of `batch`, only the clock is used."""
        settings = self.settings
        lr, bonus = (value_at(own, batch.env_steps) for own in (settings.lr, settings.entropy))
        count = math.ceil(settings.minibatch / self._length)
        for _ in range(settings.steps):
            windows = self.rng.integers(len(self._starts), size=count)
            rows = self._starts[windows] + np.arange(self._length)[:, None]  # [T, B]
            valid = np.flatnonzero(rows < self._ends[windows])
            observed, sample, index = self._upload(np.minimum(rows, self._ends[windows] - 1), valid)
            parameters, _ = self.network(observed)
            log_prob = self.heads.log_prob(parameters, sample).index_select(0, index).mean()
            entropy = self.heads.entropy(parameters).index_select(0, index).mean()
            step = self.optimizer.step(-log_prob - bonus * entropy, lr, settings.max_grad_norm)
            yield {
                "loss": step.loss,
                "entropy": entropy.detach(),
                "grad_norm": step.grad_norm,
                "lr": lr,
            }

    def _check_masks(self, rows: Array) -> None:
        if not self.heads.allows(tree_get(self._observations, rows), self._samples[rows]):
            raise UsageError(
                f"{self.settings.dataset} has actions that their masks forbid, which no "
                "policy can clone. Record a player that keeps to the masks."
            )

    def _upload(self, rows: Array, valid: Array) -> tuple[Observed, Tensor, Tensor]:
        """Return the observations and samples of the dataset's `rows`, [T, B], and `valid`."""
        observation = tree_get(self._observations, rows.ravel())
        state = is_first = None
        if self._cell:
            state = np.zeros((rows.shape[1], self._cell.state_size), np.float32)
            is_first = torch.zeros(rows.shape, dtype=torch.bool)  # A window is of one episode.
        arrays = (
            self.inputs(observation, rows.size),
            self.inputs.encoded(observation),
            self.heads.mask(observation, rows.size),
            state,
            self._samples[rows.ravel()],
            valid,
        )
        features, encoded, mask, start, sample, index = self.tensors(arrays)
        blank = self.blank_privileged(rows.size)
        return Observed(features, encoded, mask, start, is_first, privileged=blank), sample, index


def _read_dataset(folder: str | list[str] | None, spec: AgentSpec) -> EpisodeDataset:
    if spec.name:
        raise UsageError("this env has many agents, and bc clones one. Use ppo, appo or impala.")
    if folder is None:
        raise UsageError("bc needs episodes to clone. Give a folder: --set learn.dataset=DIR.")
    dataset, spaces = EpisodeDataset(folder), Spaces(spec.observation_space, spec.action_space)
    if dataset.spaces != spaces:
        raise UsageError(
            f"the episodes in {folder} have {dataset.spaces}, but the env has {spaces}. "
            "Use the env, env_config and wrappers that they were recorded with."
        )
    return dataset
