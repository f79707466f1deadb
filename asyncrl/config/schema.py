"""Every setting of a run, with its default and its limits. See docs/settings.md.

The docstring under a field is its text in docs/reference.md, so run docs/make_reference.py after
changing one. The sections `model` and `learn` are in `algorithms/settings.py`, and `cluster` and
`simulators` have files of their own.
"""

import math
import os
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

from asyncrl.actors.specs import USUAL_RESTARTS
from asyncrl.algorithms.settings import Fraction, ModelSettings, Schedule, Section, free_or_positive
from asyncrl.config.cluster_schema import MAX_ENVS, MAX_WORKERS, ClusterSettings
from asyncrl.config.simulator_schema import SimulatorSettings
from asyncrl.data.logged import absolute_source
from asyncrl.envs.heartbeat import CALLS

CONFIG_VERSION = 2
USUAL_ENVS = 8

Vectorize = Annotated[
    Literal["sync", "threads", "async", "vector_entry_point"],
    BeforeValidator(lambda mode: getattr(mode, "value", mode)),  # Gymnasium's `VectorizeMode`.
]
Seed = Annotated[int, Field(ge=0, lt=1 << 63)]
Reducer = Literal["count", "sum", "mean", "min", "max"]


def _listed(value: Any) -> Any:
    """Take a lone name as a list of one."""
    return [value] if isinstance(value, str) else value


def _one_or_many(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Opponents = Annotated[list[Any], Field(max_length=64), BeforeValidator(_one_or_many)]


def _logged_sources(sources: Any) -> Any:
    """Take one source of episodes, or several."""
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    return list(map(absolute_source, listed)) if isinstance(listed, list | tuple) else sources


class InferenceSettings(Section):
    """The section `inference`: where the policy acts, and how rows are batched for it."""

    place: Literal["auto", "worker", "main", "process", "guest"] = "auto"
    """`worker`, `main`, `process` or `guest`. `auto` is `worker` for a policy that allows it and
    has no `model.encoder` (or has a `digest`), and otherwise `main`. Samplers and evaluations
    act in their caller's process."""
    batch: Annotated[int, AfterValidator(free_or_positive)] = -1
    """The most rows in one `act`; -1 takes all that are waiting."""
    max_wait: float = Field(0.0, ge=0, le=60)
    """Seconds that a row may wait for the batch to fill, in training and `serve`."""
    threads: int = Field(0, ge=0, le=32)
    """How many calls of `act` may run at once, each in a thread. With 0 it runs in the event loop,
    which is fastest for a small network."""


class ReplaySettings(Section):
    """The section `replay`: where experience is held, and how a buffer stores and samples it."""

    place: Literal["main", "process", "guest"] = "main"
    """`main`, `process` or `guest`. On-policy, the rest of this section doesn't apply."""
    capacity: int = Field(1_000_000, ge=1, le=1 << 40)
    """Rows, of all envs together. An episode of T steps has T + 1. The oldest make room."""
    eval_capacity: int | None = Field(None, ge=1, le=1 << 40)
    """Rows of the evaluation envs. Unset, it is a tenth of `capacity`."""
    selector: Literal["uniform", "fifo", "prioritized"] = "uniform"
    """`uniform`; `prioritized`; or `fifo`, for each sample once and the oldest first."""
    alpha: Fraction = 0.6
    """A sample's chance goes with its priority to this power."""
    beta: Schedule = 0.5
    """How much of that bias `batch.weight` undoes. It may be a schedule."""
    frames: int | None = Field(None, ge=1, le=1 << 10)
    """How many frames an observation stacks. Unset, it is read from `wrappers`."""
    hindsight: bool = False
    """Relabel samples with [goals that were achieved](experience.md#hindsight)."""
    demonstrations: Annotated[list[str], BeforeValidator(_logged_sources)] = Field(
        default_factory=list
    )
    """[Logged episodes](experience.md#demonstrations) to learn from: a folder, a local Minari
    dataset's id, or a list of those."""
    demonstration_share: float = Field(0.5, gt=0, lt=1)
    """How much of each batch they make up."""
    save: bool = True
    """If false, a resumed run begins with an empty buffer and a warm-up. Older files are left."""
    keep: bool | None = None
    """Whether the saved rows still hold, when a run is resumed with another `env_config`. It must
    then be given, and is not stored."""
    factory: Any = None
    """A class or function that makes the buffer."""


class EvalSettings(Section):
    """The section `eval`: how a policy is evaluated, and how the best checkpoint is chosen."""

    env: Any = None
    """Another env to evaluate on in training, with the same spaces. It gets the same `wrappers`.
    `asyncrl evaluate` still plays `env`."""
    env_config: dict[str, Any] = Field(default_factory=dict)
    """Laid over `env_config`, unless there is an `eval.env`."""
    workers: int = Field(1, ge=1, le=MAX_WORKERS)
    """Processes for the evaluation envs."""
    explore: bool = False
    """Sample actions, here and by default in `evaluate`."""
    explore_deployed: bool = False
    """Sample by default in `predict`, deployments and `serve`. A run sets this and `explore` if
    only sampling met its `return`."""
    attributes: bool = True
    """Give the envs of `evaluate` and `every_steps` the attributes that were set in training."""
    every_steps: int | None = Field(None, ge=1)
    """Env steps between evaluations, of which the best is kept in `best/`."""
    backlog: int = Field(0, ge=0, le=100)
    """How many evaluations may wait while one plays, each with the weights of its own moment. Any
    more are merged into one."""
    episodes: int = Field(10, ge=1, le=MAX_ENVS)
    """In each evaluation."""
    max_steps: int = Field(30_000, ge=1)
    """An evaluation with a longer episode is given up, unless simulators play it. `evaluate`
    allows ten times the length of the last training episodes, if that is more."""
    seed: Seed | None = None
    """Unset, it is the run's. Each evaluation has the same starts, though not those of
    `evaluate`."""
    against: Opponents = Field(default_factory=list)
    """Opponents, as in `self_play.opponents`, of which each is played for `episodes`."""
    metric: str = "eval/episode_return"
    """What the best is chosen by: any number in a row, such as `eval/stats/picked`. With a pool and
    no `against`, it is `self_play/rating`."""
    goal: Literal["max", "min"] = "max"
    """`max` or `min`."""


class StatisticSettings(Section):
    """One entry of `statistics`: an event, and how it is reduced over a step, episode and epoch.

    The fields become those of `stats.rollup.Statistic`. See docs/data.md.
    """

    event: str | None = None
    step: Reducer | None = None
    episode: Reducer | None = None
    epoch: Literal[Reducer, "histogram"] = "mean"
    by: Annotated[list[str], BeforeValidator(_listed)] = Field(default_factory=list)
    total: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read_short_form(cls, value: Any) -> Any:
        """Take `NAME: sum` as `NAME: {epoch: sum}`, and a name alone as the defaults."""
        return {"epoch": value} if isinstance(value, str) else value or {}


Statistics = Annotated[dict[str, StatisticSettings], Field(max_length=1 << 10)]


class MonitorSettings(Section):
    """The section `monitor`: switches for statistics that need no change to the env."""

    steps: bool = False
    """Count the innermost env's steps, as `base_steps`."""
    observations: bool = False
    """Keep the mean of each key of the observations."""
    actions: bool = False
    """Keep a histogram of each head of the actions."""
    rewards: bool = False
    """Keep the mean of episodes' rewards, within the wrappers and outside them."""
    info: bool | Annotated[list[str], BeforeValidator(_listed)] = False
    """Keep the mean of each number in `info`, or of a list of keys such as `[cost, arm/torque]`."""


class RecordSettings(Section):
    """The section `record`: where whole episodes are written, and what is kept of them."""

    dir: Path | None = None
    """A folder to write episodes to. It may hold some already."""
    writer: Any = None
    """Instead, a class with a plain `write(recording)`. Each env builds one, and calls any
    `close()`. An object is copied to each worker, shared by its envs, and never closed."""
    states: bool | str = False
    """Also keep domain states, as plain data: the env's `state`, or the attribute or method that
    you name. In a deployment, they are the caller's."""
    frames: bool = False
    """Also keep what `render` gives, which needs `env_config.render_mode=rgb_array`."""


class WatchSettings(Section):
    """The settings for measuring and recording an env outside a run, as in a deployment.

    `Settings` has the same three.
    """

    statistics: Statistics = Field(default_factory=dict)
    monitor: MonitorSettings = MonitorSettings()
    record: RecordSettings = RecordSettings()


class PolicySettings(Section):
    """One entry of `policies`. A policy learns, unless its weights are frozen or it is random."""

    frozen: bool = False
    random: bool = False
    model: dict[str, Any] = Field(default_factory=dict)
    learn: dict[str, Any] = Field(default_factory=dict)


def _read_policies(policies: Any) -> Any:
    """Take a list of names, or a name with nothing under it, as policies that just learn."""
    if isinstance(policies, list | tuple | set) and all(isinstance(n, str) for n in policies):
        return {name: {} for name in policies}
    if isinstance(policies, dict):
        return {name: options or {} for name, options in policies.items()}
    return policies


class SelfPlaySettings(Section):
    """The section `self_play`: [whom a game of many agents is played against](self-play.md)."""

    pool: int = Field(0, ge=0, le=256)
    """How many past versions are kept as opponents."""
    every: int = Field(20_000, ge=1)
    """Env steps between two versions that join the pool."""
    current: float = Field(0.25, ge=0, le=1)
    """The share of episodes that the policy plays against itself as it is now."""
    opponents: Opponents = Field(default_factory=list)
    """Fixed ones, beside the past versions: `random`, a run or a checkpoint, or a class."""

    @property
    def is_on(self) -> bool:
        return bool(self.pool or self.opponents)


class ReportSettings(Section):
    """The section `report`: the batches that the agent's `report` method is given."""

    batches: int = Field(1, ge=1, le=1 << 10)
    """How many batches from each replay the agent's `report` is called on."""
    length: int | None = Field(None, ge=1, le=1 << 14)
    """Rows in each of their sequences. Unset, it is `learn.length`, or 16."""


class InitSettings(Section):
    """The section `init`: a warm start from another run's weights."""

    run: Path | None = None
    """A run or a checkpoint to take weights from, until the folder has a checkpoint of its own."""
    only: str = "*"
    """A shell-style pattern of the weights' names, such as `network/actor*`."""


class LearnerSettings(Section):
    """The section `learner`: where the learner runs, and with how many threads."""

    place: Literal["main", "process", "guest"] = "main"
    """`main`, `process` or `guest`."""
    threads: int | None = Field(None, ge=1, le=1 << 10)
    """How many threads the learner has. Unset, torch has the CPUs less `workers`, and the kernels
    all the CPUs; each from 1 to 4. Simulators are left one CPU."""
    engine: Literal["kernels", "torch"] = "kernels"
    """What runs dense layers, memory and Adam on a CPU: [`kernels`](engine.md) or
    plain `torch`."""
    trace: bool = True
    """Run updates from a [trace](engine.md#traced-updates), where that computes the same."""


class FaultSettings(Section):
    """The section `faults`: when an env counts as hung, and how what fails is restarted."""

    restart: bool = True
    """If false, the first fault fails the run, with its traceback. `RestartEnv` still works."""
    budget: int | None = Field(None, ge=0)
    """Restarts in a row that an env or a worker gets without completing a step, after which the run
    fails. Unset, a run goes on while any env works. Samplers and pools then allow 10."""
    outage_timeout: PositiveFloat | None = 3600.0
    """With no `budget`, seconds for which training waits while all envs are down. Null is for
    ever."""
    backoff: NonNegativeFloat = 0.05
    """Seconds before the second restart in a row. The first is immediate."""
    max_backoff: NonNegativeFloat = 30.0
    """The wait doubles up to this, but only for an env that has worked before."""
    start_timeout: PositiveFloat | None = 300.0
    """Seconds for an env's constructor. Null removes any of these timeouts."""
    reset_timeout: PositiveFloat | None = 120.0
    """Seconds for one `reset`."""
    step_timeout: PositiveFloat | None = 60.0
    """Seconds for one `step`."""
    call_timeout: PositiveFloat | None = 120.0
    """Seconds for one `get_attr`, `set_attr` or `call`."""
    close_timeout: PositiveFloat | None = 10.0
    """Seconds for `close`."""
    crash_reward: float | None = None
    """A `step` that raises or returns a bad value ends its episode as terminal, with this
    reward."""

    @property
    def restarts(self) -> int:
        """The restarts in a row that are allowed where there must be a limit, as in a sampler."""
        return USUAL_RESTARTS if self.budget is None else self.budget

    @property
    def outlasts_outages(self) -> bool:
        """Whether training retries its envs without a limit."""
        return self.restart and self.budget is None

    @property
    def timeouts(self) -> dict[str, float]:
        """The timeout in seconds for each kind of call into an env, or infinity if it has none."""
        return {call: getattr(self, f"{call}_timeout") or math.inf for call in CALLS[1:]}


class Intervals(Section):
    """The section `every`: how often a run logs, saves and reports."""

    log: float = Field(2.0, ge=0.001)
    """Seconds between rows of metrics."""
    save: float = Field(60.0, ge=0.001)
    """Seconds between checkpoints."""
    report: float = Field(60.0, ge=0.001)
    """Seconds between the agent's reports."""
    save_iterations: int | None = Field(None, ge=1)
    """Also save after this many iterations. Learning doesn't wait, so quick ones share a
    checkpoint."""


class Settings(Section):
    """All the settings of a run. None stands for a value that is worked out when the run starts."""

    version: Literal[1, 2] = 2
    """Of this format of settings."""
    env: Any = None
    """A Gymnasium or PettingZoo id, `module:Id`, `package.module:Name` or `file.py:Name`."""
    env_config: dict[str, Any] = Field(default_factory=dict)
    """The env's keyword arguments. Null clears stored ones."""
    reset_options: dict[str, Any] | None = None
    """Given to each `reset` of an env, as its `options`."""
    wrappers: list[Any] = Field(default_factory=list)
    """Innermost first, as in `[ClipAction, {TimeLimit: {max_episode_steps: 200}}]`. A bare name is
    ours or Gymnasium's; others are named like envs."""
    algo: Any = "ppo"
    """A built-in algorithm, or an agent of yours, named like an env."""
    dir: Path | None = None
    """The run's folder. Unset, it is a new one under `runs/`."""
    restore: Path | None = None
    """Another run or checkpoint, which is copied into an empty `dir` to go on from."""
    trust: bool = False
    """Accept the code and the variables that another's run names. It is not stored."""
    debug: bool = False
    """Run [everything in this process](debugging.md), with no restarts or timeouts. It is not
    stored."""
    time_limit: PositiveFloat | None = None
    """Seconds from this invocation's start, after which it saves and exits 75."""
    stop: dict[str, float | None] = Field(default_factory=dict)
    """Limits on `steps`, `seconds`, `iterations`, `return` or any metric."""
    seed: Seed | None = None
    """Unset, it is random."""
    deterministic: bool = False
    """Give the same weights for any number of workers. For PPO, APPO and IMPALA."""
    device: str = Field("cpu", pattern=r"^(cpu|auto|cuda(:\d+)?)$")
    """The learner's: `cpu`, `cuda`, `cuda:N` or `auto`. See [GPUs](gpus.md)."""
    listen: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """`HOST:PORT` or `[::]:PORT`, for guests to join. A bare port is on loopback, and port 0 is any
    free one."""
    simulators: SimulatorSettings = SimulatorSettings()
    launcher: Literal["ray"] | None = None
    """`ray`, to have Ray place the workers; or in a sweep and with `--seeds`, whole runs."""
    envs: int = Field(USUAL_ENVS, ge=0, le=MAX_ENVS)
    """Copies of the env, not counting guests'. With 0, a run waits for guests or simulators."""
    eval_envs: int = Field(0, ge=0, le=MAX_ENVS)
    """Further copies, for evaluation. They play for `eval.every_steps`, or without that all the
    time."""
    workers: int | None = Field(None, ge=0, le=MAX_WORKERS)
    """Env processes, at most `envs`; 0 keeps the envs in this one. Unset, it is the CPUs, less one
    if there are over two, or for training on Atari, over one. For an env as cheap as CartPole, one
    is enough."""
    learners: int = Field(1, ge=1, le=64)
    """Processes that share each batch, and average their gradients."""
    vectorize: Vectorize = "sync"
    """How a worker steps its envs: `sync`, `threads`, `async` or `vector_entry_point`."""
    window: int | None = Field(None, ge=1, le=MAX_ENVS)
    """Episodes behind `episode_return`. Unset, it is 20, or `envs` if more."""
    raw_returns: bool = True
    """Report returns as the env paid them, beneath any `NormalizeReward` or `ClipReward`."""
    check_env: bool = True
    """Look, as the envs start, for copies that aren't separate and spaces that `reset` changes."""
    episode_timeout: PositiveFloat | None = None
    """An episode that takes no step for this many seconds is left out of the statistics."""
    keep_checkpoints: int = Field(3, ge=1)
    """How many of the newest are kept, besides the best."""
    sinks: list[Any] = Field(default_factory=list)
    """Where else the metrics go: `tensorboard`, `wandb`, `mlflow`, or classes of yours."""
    init: InitSettings = InitSettings()
    policy_map: Any = None
    """With many agents, a table from each, or from a pattern such as `red_*`, to a policy's name.
    Unset, agents with equal spaces share one."""
    policies: Annotated[dict[str, PolicySettings], BeforeValidator(_read_policies)] = Field(
        default_factory=dict
    )
    """A list of policies' names; or by name, `{frozen: true}`, `{random: true}`, or a `model` and a
    `learn` to lay over the run's."""
    self_play: SelfPlaySettings = SelfPlaySettings()
    model: ModelSettings = ModelSettings()
    learn: dict[str, Any] = Field(default_factory=dict)
    """The algorithm's own settings."""
    inference: InferenceSettings = InferenceSettings()
    replay: ReplaySettings = ReplaySettings()
    learner: LearnerSettings = LearnerSettings()
    eval: EvalSettings = EvalSettings()
    report: ReportSettings = ReportSettings()
    statistics: Statistics = Field(default_factory=dict)
    """By name, what to make of an env's events, as in `{picked: sum}`."""
    monitor: MonitorSettings = MonitorSettings()
    record: RecordSettings = RecordSettings()
    faults: FaultSettings = FaultSettings()
    cluster: ClusterSettings = ClusterSettings()
    every: Intervals = Intervals()

    @field_validator("envs")
    @classmethod
    def _check_envs(cls, envs: int, info: ValidationInfo) -> int:
        simulators = info.data.get("simulators")
        if not (envs or info.data.get("listen") or (simulators and simulators.listen)):
            raise ValueError("it should be at least 1, unless guests or simulators can call in")
        return envs

    @property
    def is_vector(self) -> bool:
        """Whether `env` makes a native vector env."""
        return self.vectorize == "vector_entry_point"

    @property
    def uses_env_state(self) -> bool:
        """Whether any policy has `model.critic_state`."""
        own = (policy.model.get("critic_state") for policy in self.policies.values())
        return self.model.critic_state or any(own)

    @property
    def evaluates_on_simulators(self) -> bool:
        """Whether simulators play the evaluations, for want of envs that could."""
        has_envs = self.env is not None and (self.envs or self.eval_envs)
        return bool(self.simulators.listen) and not has_envs

    @property
    def constant_eval_envs(self) -> int:
        """How many envs play beside training all the time."""
        return 0 if self.eval.every_steps else self.eval_envs

    @property
    def constant_eval_indices(self) -> range:
        """The indices of the envs that play beside training, which follow the training envs'."""
        return range(self.envs, self.envs + self.constant_eval_envs)

    @property
    def periodic_eval_envs(self) -> int:
        """How many envs play for `eval.every_steps`: `eval_envs`, or a quarter of the others."""
        if not self.eval.every_steps:
            return 0
        return min(self.eval_envs or math.ceil(self.envs / 4), self.eval.episodes)

    @property
    def limits(self) -> dict[str, float]:
        """The stop rule, less the limits that were set to null to be rid of them."""
        return {name: limit for name, limit in self.stop.items() if limit is not None}
