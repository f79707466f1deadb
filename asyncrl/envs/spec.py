"""What a worker is told about its envs."""

from collections.abc import Mapping
from dataclasses import dataclass

from asyncrl.envs.recipe import EnvRecipe
from asyncrl.envs.watch import WatchSpec


@dataclass(frozen=True)
class EnvGroupSpec:
    """Which envs a worker holds, and how. An env's slot is its place in `indices`."""

    recipe: EnvRecipe
    indices: range
    worker: int
    """From 1, or 0 for the main process."""
    seed: int
    timeouts: Mapping[str, float]
    """Seconds for each of `heartbeat.CALLS`."""
    watch: WatchSpec
    threads: bool = False
    """Whether each env makes its calls in a thread of its own."""
    infos: bool = False
    """Whether rows carry the envs' `info`."""
    evaluation: bool = False
    deterministic: bool = False
    crash_reward: float | None = None
    episode_timeout: float | None = None
    keeps_pace: bool = False
    """Whether the run waits for an unroll from every stream, so that none may get ahead."""
    first_seeded: int = 0
    """Indices count from this one in the envs' seeds."""

    def name_at(self, slot: int) -> str:
        """Name the env object that holds `slot`."""
        indices = self.indices
        if self.recipe.is_vector:
            return f"envs {indices[0]}-{indices[-1]}"
        return f"env {indices[slot]}"
