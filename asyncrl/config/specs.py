"""The specs that `resolve` makes: settings with every value decided and every name found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from asyncrl.actors.platform import granted_cpus
from asyncrl.algorithms.opponents import Opponent
from asyncrl.algorithms.settings import LearnSettings
from asyncrl.config.registry import Component
from asyncrl.config.schema import Settings
from asyncrl.data.protocols import AgentTemplate
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.envs.watch import WatchSpec
from asyncrl.replay.source import SourceTraits

Schema = TypeVar("Schema", bound=Settings, covariant=True, default=Settings)

MAX_THREADS = 4
"""Of a learner, by default. Dense networks of ordinary size only get slower with more."""


@dataclass(frozen=True, kw_only=True)
class RunSpec(Generic[Schema]):
    """All that envs and a policy are built from, whether to train, evaluate, sample or serve."""

    settings: Schema
    """In these, `model.encoder` is the class itself, and `learn` is whole."""
    seed: int
    workers: int
    """How many processes step the envs. With 0, this one does."""
    recipe: EnvRecipe
    watch: WatchSpec
    policy: Component
    """What makes the policy from an `AgentSpec`. Its value is None if actions are to be random."""
    algorithm: Component | None
    """The learner's class, if it has been loaded."""
    learn: LearnSettings | None
    """With an algorithm, the section `learn` as an instance of its `Settings`."""
    find_algorithm: Callable[[], Any] | None
    """Returns the learner's class, for a policy that needs a part of it."""
    code_names: dict[str, Any]
    """The settings `env`, `wrappers` and `model.encoder`, as the names to store or send."""
    opponents: tuple[Opponent, ...] = ()
    """Those of `self_play.opponents`. Whoever trains adds them, since they may be other runs."""

    @property
    def uses_processes(self) -> bool:
        """Whether envs are kept out of this process. A head may have only evaluation envs."""
        return self.workers > 0 or (not self.settings.envs and self.settings.workers != 0)

    @property
    def learner_cpus(self) -> int:
        """How many CPUs the learner may use. One is left for answering simulators at once."""
        return max(granted_cpus() - bool(self.settings.simulators.listen), 1)

    def agent(self, seed: int) -> AgentTemplate:
        """Return what a policy or a learner is built from, but for the spaces."""
        settings = self.settings
        return AgentTemplate(
            model=settings.model.model_dump(),
            learn=settings.learn,
            seed=seed,
            device=settings.device,
            threads=settings.learner.threads or self._usual_threads(),
            budget=settings.limits.get("steps", settings.limits.get("env_steps")),
            find_algorithm=self.find_algorithm,
            deterministic=settings.deterministic,
            trace=settings.learner.trace,
            is_beside_envs=not self.uses_processes,
            engine=settings.learner.engine,
            policies={name: policy.model_dump() for name, policy in settings.policies.items()},
        )

    def _usual_threads(self) -> int:
        # Sums split across threads round differently, so the count must not depend on `workers`.
        if self.settings.deterministic:
            return 1
        return max(min(self.learner_cpus - self.workers, MAX_THREADS), 1)


@dataclass(frozen=True, kw_only=True)
class TrainingSpec(RunSpec):
    """A `RunSpec`, with all that only training needs."""

    algorithm: Component
    learn: LearnSettings
    traits: SourceTraits
    """Those of its experience source."""
    takes_many_agents: bool
    buffer: Component | None
    """The setting `replay.factory`."""
    eval_recipe: EnvRecipe
    sinks: list[Component]
    window: int
    stored: dict[str, Any]
    """The settings as `config.yaml` and checkpoints hold them."""
    against: tuple[Opponent, ...] = ()
    """Those of `eval.against`, which are added likewise."""
    opponent_records: dict[str, dict[str, Any]] = field(default_factory=dict)
    launched_workers: int
    launched_envs: int
    """What a launcher is to place. `workers` and `settings.envs` are then 0."""
