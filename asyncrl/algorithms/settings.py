"""The settings that algorithms share: the `model` section, and the four kinds of `learn`."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from ruamel.yaml import YAML

from asyncrl.replay.buffer_source import BufferSource, SampleShape
from asyncrl.replay.demonstrations import DemonstrationSource
from asyncrl.replay.digests import DigestQueue
from asyncrl.replay.hindsight import HindsightAndDemonstrations, HindsightSource
from asyncrl.replay.queue import UnrollQueue
from asyncrl.replay.source import ExperienceSource, SourceOptions

__all__ = ["DigestSettings", "OnPolicySettings", "SequenceSettings", "TransitionSettings"]

_NUMBER = TypeAdapter(NonNegativeFloat, config=ConfigDict(allow_inf_nan=False))


class Section(BaseModel):
    """A group of settings, which refuses names that it doesn't know.

    The docstring under a field is its meaning, in `asyncrl settings` and docs/reference.md.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _read_as_meant(
        cls, value: Any, check: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        """Take a heading with nothing under it, and a choice in any letter case."""
        if value is None:
            default = cls.model_fields[info.field_name or ""].get_default(call_default_factory=True)
            if isinstance(default, Section) or default in ([], {}):
                return default
        try:
            checked = check(value)
        except ValidationError as error:
            kind = error.errors()[0]["type"]
            if isinstance(value, str) and kind in ("literal_error", "string_pattern_mismatch"):
                with suppress(ValidationError):
                    return check(value.lower())
            raise
        if isinstance(value, bool) and type(checked) in (int, float):
            raise ValueError("it should be a number")
        return checked


def _read_schedule(value: Any) -> Any:
    try:
        if not isinstance(value, list | tuple):
            return _NUMBER.validate_python(value)
        points = [[_NUMBER.validate_python(x), _NUMBER.validate_python(y)] for x, y in value]
        if points and all(a[0] < b[0] for a, b in pairwise(points)):
            return points
    except (ValidationError, TypeError, ValueError):
        pass
    raise ValueError(
        "it should be a number of at least 0, or [env steps, value] points in order, "
        "such as [[0, 1e-3], [1e6, 0]]"
    )


Schedule = Annotated[float | list[list[float]], BeforeValidator(_read_schedule)]
"""A constant, or points [env steps, value] joined by straight lines and level beyond the ends."""

Fraction = Annotated[float, Field(ge=0, le=1)]


def value_at(schedule: Schedule, env_steps: int) -> float:
    """Return the value of `schedule` after `env_steps`."""
    if isinstance(schedule, list):
        if env_steps >= schedule[-1][0]:
            return float(schedule[-1][1])
        steps, values = zip(*schedule, strict=True)
        return float(np.interp(env_steps, steps, values))
    return schedule


Width = Annotated[int, Field(ge=1, le=1 << 15)]
_Convolution = Annotated[list[Width], Field(min_length=3, max_length=3)]


class ModelSettings(Section):
    """The section `model`: the networks, and how observations and actions are treated."""

    hidden: list[Width] = Field([64, 64], max_length=64)
    """The width of each dense layer."""
    activation: Literal["tanh", "relu", "elu"] = "tanh"
    """`tanh`, `relu` or `elu`."""
    shared: bool = False
    """Use one trunk for the policy and the value."""
    normalize_observations: bool = True
    """Scale Box entries by running statistics, and clip them at 10. Those are saved with the
    policy, and frozen outside training."""
    normalize_images: bool = True
    """Do the same for images that are not pictures. If false, they are only divided by their
    bound."""
    normalize_pictures: bool = False
    """Do the same for pictures, which are images of bytes from 36 by 36. It brings out small
    things that move before a still background."""
    mask: Annotated[str, Field(min_length=1)] | Literal[False] | None = None
    """The key of the observation, or of `info`, that holds the action mask. Unset, the usual places
    are looked in. With `false`, only an `action_mask` in what the policy observes is obeyed."""
    max_bound: PositiveFloat | None = None
    """A bound of an action that is this large stands for infinity. Unset, only the limit of its
    dtype does."""
    distributions: dict[str, str] = {}
    """By space type or head, as in `{Box: squashed_gaussian, arm/grip: gaussian}`."""
    log_std: float = 0.0
    """Where Gaussians start."""
    temperature: PositiveFloat = 1.0
    """It divides logits, and multiplies standard deviations. `evaluate` may change it."""
    memory: Annotated[Literal["none", "gru", "lstm"], BeforeValidator(lambda x: x or "none")] = (
        "none"
    )
    """`none`, `gru` or `lstm`. It is cleared as each episode begins, and trained through
    `learn.unroll` rows, or from replay through `learn.context` and `learn.length`."""
    memory_size: int = Field(64, ge=1, le=1 << 13)
    """The memory's width."""
    cnn: list[_Convolution] | None = Field(None, min_length=1, max_length=64)
    """`[channels, kernel, stride]` for each layer. Unset, it goes by the image's size."""
    cnn_padding: bool = True
    """Pad an image where strides would otherwise miss its last rows or columns."""
    bfloat16: bool = True
    """Train wide hidden layers and a picture's CNN with [bfloat16 products](engine.md#precision),
    on a CPU that has them. Acting is float32."""
    board_side: int = Field(32, ge=0)
    """With `cnn` unset, an image whose shorter side is at most this keeps its resolution."""
    small_boards: bool | None = None
    """Give a CNN to [a board](many-agents.md#boards) with sides under 16. Unset, that is done only
    with many agents."""
    encoder: Any = None
    """A `torch.nn.Module` of yours that reads observations, named like an env."""
    encoder_config: dict[str, Any] = {}
    """The encoder's keyword arguments."""
    encoder_training: bool = True
    """Put the encoder in `train()` mode for gradient steps. If false, it stays in `eval()`."""
    ignore: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = []
    """Entries that no network is to see, as in `[mission, arm/serial]`."""
    critic_only: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = []
    """Entries that only [a critic](models.md#a-critic-that-sees-more) sees, in training."""
    critic_state: bool = False
    """With many agents, [the critics also see](many-agents.md#a-critic-that-sees-the-state)
    the env's `state()`."""


class SteadyingSettings(Section):
    """What keeps the noise of the last gradient steps out of the policy that a run saves."""

    lr_decay: Fraction = 0.5
    """The last share of `stop.steps`, over which an `lr` that is one number falls to a fiftieth."""
    weight_averaging: float = Field(0.02, ge=0, le=0.5)
    """The saved policy is a running mean of the weights, over about this share of the updates."""


SourceFactory = Callable[[], ExperienceSource[Any]]


class LearnSettings(Section):
    """The base of an algorithm's `Settings`: the section `learn`, which also chooses its replay."""

    @abstractmethod
    def experience_source(self, options: SourceOptions) -> SourceFactory:
        """Return what builds the algorithm's experience source.

        It may be called in another process, which imports whatever it refers to. So it should
        refer to plain values, and not to these settings, whose module may import torch.
        """


class OnPolicySettings(LearnSettings):
    """The settings of an on-policy learner, which gets each `Batch` once."""

    unroll: int = Field(64, ge=1, le=1 << 20)
    """Rows of each env in a batch."""
    max_lag: int = Field(1, ge=0, le=64)
    """How many batches acting may be ahead of learning. With 0, they take turns."""

    def experience_source(self, options: SourceOptions) -> SourceFactory:
        return partial(
            UnrollQueue,
            envs=options.envs,
            unroll=self.unroll,
            max_lag=self.max_lag,
            deterministic=options.deterministic,
        )


class DigestSettings(LearnSettings):
    """The settings of a learner whose policy digests its own unrolls. It gets `Results`."""

    unroll: int = Field(64, ge=1, le=1 << 20)
    """Rows between an env's messages."""
    max_lag: int = Field(1, ge=0, le=64)
    """How many batches may wait before the envs pause."""
    batch: int = Field(1, ge=1, le=1 << 20)
    """The fewest results in an iteration."""

    def experience_source(self, options: SourceOptions) -> SourceFactory:
        return partial(DigestQueue, unroll=self.unroll, batch=self.batch, max_lag=self.max_lag)


def free_or_positive(value: float) -> float:
    """Validate a setting that is over 0, or -1 for no limit."""
    if value != -1 and value <= 0:
        raise ValueError("it should be over 0, or -1")
    return value


TrainRatio = Annotated[float, Field(le=1e9), AfterValidator(free_or_positive)]
BatchSize = Annotated[int, Field(ge=1, le=1 << 20)]


class OffPolicySettings(LearnSettings):
    """The settings of every learner from a buffer. Derive yours from one of the next two."""

    train_ratio: TrainRatio = 32.0
    """Rows trained for each env step; -1 lets both sides run free. With batches of 64, 16 is one
    update in four steps."""
    batch: BatchSize = 16
    """Samples in a batch."""
    warmup: int = Field(1000, ge=0)
    """Env steps before learning begins. They earn no training."""
    ahead: int = Field(32, ge=1, le=1 << 12)
    """How many batches the envs may be ahead of the learner."""
    unroll: int = Field(8, ge=1, le=1 << 20)
    """Rows that an env sends at a time."""
    iteration_steps: int = Field(1000, ge=1)
    """Env steps that count as an iteration."""
    clip_rewards: bool = False
    """Store rewards clipped to between -1 and 1."""

    def sample_shape(self, options: SourceOptions) -> SampleShape:
        """Say what one sample is."""
        return SampleShape()

    def source_class(self, options: SourceOptions) -> type[BufferSource]:
        """Return the kind of source that the settings of `replay` ask for."""
        if options.hindsight:
            return HindsightAndDemonstrations if options.demonstrations else HindsightSource
        return DemonstrationSource if options.demonstrations else BufferSource

    def experience_source(self, options: SourceOptions) -> SourceFactory:
        settings = self.model_dump(include=set(OffPolicySettings.model_fields))
        return partial(self.source_class(options), options, self.sample_shape(options), **settings)


class TransitionSettings(OffPolicySettings):
    """The settings of an off-policy learner that gets `Transitions`."""

    gamma: Fraction = 0.99
    """The discount. With `replay.hindsight`, it is 0.95."""
    n_step: int = Field(1, ge=1, le=1 << 10)
    """Steps of reward in a transition."""

    def sample_shape(self, options: SourceOptions) -> SampleShape:
        return SampleShape(n_step=self.n_step, gamma=self.gamma)


class SequenceSettings(OffPolicySettings):
    """The settings of an off-policy learner that gets `Sequences`."""

    length: int = Field(64, ge=1, le=1 << 14)
    """Rows of a sequence that are trained on."""
    context: int = Field(0, ge=0, le=1 << 14)
    """Rows before those, to warm a memory up."""

    def sample_shape(self, options: SourceOptions) -> SampleShape:
        return SampleShape(length=self.length, context=self.context)


def load_presets(algorithm: str) -> dict[str, dict[str, Any]]:
    """Read a built-in algorithm's presets: settings, by the env's name without its version.

    Those under `default` lie beneath the others, and apply to any env.
    """
    text = files(__package__).joinpath("presets", f"{algorithm}.yaml").read_text("utf-8")
    return dict(YAML(typ="safe").load(text))
