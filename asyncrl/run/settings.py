"""Every setting of a run, with its default and its limits. See docs/settings.md."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from asyncrl.algorithms.settings import Fraction, ModelSettings, Schedule, Section, free_or_positive
from asyncrl.cluster.settings import MAX_ENVS, MAX_WORKERS, ClusterSettings

CONFIG_VERSION = 1
USUAL_ENVS = 8

Vectorize = Annotated[
    Literal["sync", "threads", "async", "vector_entry_point"],
    BeforeValidator(lambda mode: getattr(mode, "value", mode)),  # Gymnasium's `VectorizeMode`.
]
Seed = Annotated[int, Field(ge=0, lt=1 << 63)]
Reducer = Literal["count", "sum", "mean", "min", "max"]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class InferenceSettings(Section):
    place: Literal["auto", "worker", "main", "process", "guest"] = "auto"
    batch: Annotated[int, AfterValidator(free_or_positive)] = -1
    max_wait: float = Field(0.0, ge=0, le=60)
    threads: int = Field(0, ge=0, le=32)


class ReplaySettings(Section):
    place: Literal["main", "process", "guest"] = "main"
    capacity: int = Field(1_000_000, ge=1, le=1 << 40)
    eval_capacity: int | None = Field(None, ge=1, le=1 << 40)
    selector: Literal["uniform", "fifo", "prioritized"] = "uniform"
    alpha: Fraction = 0.6
    beta: Schedule = 0.5
    frames: int | None = Field(None, ge=1, le=1 << 10)
    save: bool = True
    factory: Any = None


class EvalSettings(Section):
    env: Any = None
    env_config: dict[str, Any] = Field(default_factory=dict)
    workers: int = Field(1, ge=1, le=MAX_WORKERS)
    explore: bool = False
    every_steps: int | None = Field(None, ge=1)
    episodes: int = Field(10, ge=1, le=MAX_ENVS)
    max_steps: int = Field(30_000, ge=1)
    seed: Seed | None = None
    metric: str = "eval/episode_return"
    goal: Literal["max", "min"] = "max"


class StatisticSettings(Section):
    event: str | None = None
    step: Reducer | None = None
    episode: Reducer | None = None
    epoch: Literal[Reducer, "histogram"] = "mean"
    by: Annotated[list[str], BeforeValidator(_listed)] = Field(default_factory=list)
    total: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read_short_form(cls, value: Any) -> Any:
        return {"epoch": value} if isinstance(value, str) else value or {}


Statistics = Annotated[dict[str, StatisticSettings], Field(max_length=1 << 10)]


class MonitorSettings(Section):
    steps: bool = False
    observations: bool = False
    actions: bool = False
    rewards: bool = False
    info: bool | Annotated[list[str], BeforeValidator(_listed)] = False


class RecordSettings(Section):
    dir: Path | None = None
    writer: Any = None
    states: bool | str = False
    frames: bool = False


class WatchSettings(Section):
    """What is learned of an env as it plays, wherever that is."""

    statistics: Statistics = Field(default_factory=dict)
    monitor: MonitorSettings = MonitorSettings()
    record: RecordSettings = RecordSettings()


class PolicySettings(Section):
    frozen: bool = False
    random: bool = False


def _read_policies(policies: Any) -> Any:
    """Take a list of names, or a name with nothing under it, as policies that just learn."""
    if isinstance(policies, list | tuple | set) and all(isinstance(n, str) for n in policies):
        return {name: {} for name in policies}
    return {k: v or {} for k, v in policies.items()} if isinstance(policies, dict) else policies


class ReportSettings(Section):
    batches: int = Field(1, ge=1, le=1 << 10)
    length: int | None = Field(None, ge=1, le=1 << 14)


class InitSettings(Section):
    run: Path | None = None
    only: str = "*"


class LearnerSettings(Section):
    place: Literal["main", "process", "guest"] = "main"
    threads: int | None = Field(None, ge=1, le=1 << 10)


class FaultSettings(Section):
    restart: bool = True
    budget: int = Field(10, ge=0)
    backoff: NonNegativeFloat = 0.05
    max_backoff: NonNegativeFloat = 30.0
    start_timeout: PositiveFloat | None = 300.0
    reset_timeout: PositiveFloat | None = 120.0
    step_timeout: PositiveFloat | None = 60.0
    call_timeout: PositiveFloat | None = 120.0
    close_timeout: PositiveFloat | None = 10.0
    crash_reward: float | None = None


class Intervals(Section):
    log: float = Field(2.0, ge=0.001)
    save: float = Field(60.0, ge=0.001)
    report: float = Field(60.0, ge=0.001)
    save_iterations: int | None = Field(None, ge=1)


class Settings(Section):
    """None stands for a value that is worked out when the run starts."""

    version: Literal[1] = 1
    env: Any = None
    env_config: dict[str, Any] = Field(default_factory=dict)
    wrappers: list[Any] = Field(default_factory=list)
    algo: Any = "ppo"
    dir: Path | None = None
    restore: Path | None = None
    time_limit: PositiveFloat | None = None
    stop: dict[str, float | None] = Field(default_factory=dict)
    seed: Seed | None = None
    deterministic: bool = False
    device: str = Field("cpu", pattern=r"^(cpu|auto|cuda(:\d+)?)$")
    listen: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    launcher: Literal["ray"] | None = None
    envs: int = Field(USUAL_ENVS, ge=0, le=MAX_ENVS)
    eval_envs: int = Field(0, ge=0, le=MAX_ENVS)
    workers: int | None = Field(None, ge=0, le=MAX_WORKERS)
    learners: int = Field(1, ge=1, le=64)
    vectorize: Vectorize = "sync"
    window: int | None = Field(None, ge=1, le=MAX_ENVS)
    episode_timeout: PositiveFloat | None = None
    keep_checkpoints: int = Field(3, ge=1)
    sinks: list[Any] = Field(default_factory=list)
    init: InitSettings = InitSettings()
    policy_map: Any = None
    policies: Annotated[dict[str, PolicySettings], BeforeValidator(_read_policies)] = Field(
        default_factory=dict
    )
    model: ModelSettings = ModelSettings()
    learn: dict[str, Any] = Field(default_factory=dict)
    """Checked by the algorithm's own `Settings`."""
    inference: InferenceSettings = InferenceSettings()
    replay: ReplaySettings = ReplaySettings()
    learner: LearnerSettings = LearnerSettings()
    eval: EvalSettings = EvalSettings()
    report: ReportSettings = ReportSettings()
    statistics: Statistics = Field(default_factory=dict)
    monitor: MonitorSettings = MonitorSettings()
    record: RecordSettings = RecordSettings()
    faults: FaultSettings = FaultSettings()
    cluster: ClusterSettings = ClusterSettings()
    every: Intervals = Intervals()

    @field_validator("envs")
    @classmethod
    def _check_envs(cls, envs: int, info: ValidationInfo) -> int:
        if not envs and not info.data.get("listen"):
            raise ValueError("it should be at least 1, unless listen lets guests bring envs")
        return envs

    @property
    def is_vector(self) -> bool:
        """Whether `env` makes a native vector env."""
        return self.vectorize == "vector_entry_point"

    @property
    def limits(self) -> dict[str, float]:
        """The stop rule, less the limits that were set to null to be rid of them."""
        return {name: limit for name, limit in self.stop.items() if limit is not None}
