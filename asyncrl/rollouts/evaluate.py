"""Turn a checkpoint or a policy, and settings, into an evaluation on envs.

The playing itself is in `evaluator.py`.
"""

import inspect
import math
import numbers
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from asyncrl.actors import open_fork_server
from asyncrl.config import registry
from asyncrl.config.layers import Layer, SettingLayers, differences, merge, overriding
from asyncrl.config.resolve import find_env, resolve
from asyncrl.config.schema import USUAL_ENVS, EvalSettings, Settings
from asyncrl.config.sources import read_config
from asyncrl.config.specs import RunSpec
from asyncrl.data.episode_files import EpisodeFolder
from asyncrl.data.scores import Score, step_limit
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError, import_extra, raising_causes
from asyncrl.roles.env_rpc import Assignments
from asyncrl.rollouts.evaluator import Callbacks, Evaluator, Scores
from asyncrl.rollouts.matches import PolicyAssignment, arrange_match
from asyncrl.rollouts.user_policy import UserPolicy, assignments_for, check_policy, settings_for
from asyncrl.runtime.placement import limiting_threads, modules_to_preload
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.compatibility import OF_LEARNING_ONLY
from asyncrl.storage.layout import CONFIG
from asyncrl.storage.load_policy import TrainedPolicy, check_checkpoint, policy_class
from asyncrl.storage.opponents import copy_runs, load_opponents
from asyncrl.storage.trust import TO_PLAY, check_trust, is_trusted_by

DEFAULT_EPISODES = 10
# What a loaded policy brings from its run, if it is given no env.
_OF_THE_ENV = (
    *("env", "env_config", "reset_options", "wrappers", "vectorize", "raw_returns", "check_env"),
    *("envs", "faults", "seed", "policy_map", "eval"),
)

_OnScores = Callable[[Scores], Awaitable[None] | None]


@dataclass(frozen=True)
class Request:
    """The arguments of `evaluate` that are not settings."""

    episodes: int | None = None
    steps: int | None = None
    explore: bool | None = None
    against: str | os.PathLike[str] | type | None = None
    out: str | os.PathLike[str] | None = None
    video: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name, count in (("episodes", self.episodes), ("steps", self.steps)):
            if count is None:
                continue
            is_whole = isinstance(count, numbers.Real) and count % 1 == 0
            if not is_whole or count < 1:
                raise UsageError(f"{name} can't be {count!r}: give a whole number of at least 1.")


async def evaluate_on_envs(
    policy: Checkpoint | Any,
    given: Sequence[Layer],
    request: Request,
    on_score: Callable[[Score], None],
    on_progress: Callable[[str], None],
) -> Scores:
    """Play a checkpoint or a policy object on envs. `on_score` gets each score, in order."""
    steps = request.steps or math.inf
    episodes = request.episodes or (math.inf if request.steps else DEFAULT_EPISODES)
    folder = None if request.out is None else EpisodeFolder(request.out)
    callbacks = Callbacks(on_score=on_score, folder=folder, on_progress=on_progress)
    with ExitStack() as stack:
        if request.video is not None:
            open_video = import_extra("asyncrl.rollouts.video", "video").open_video
            video = stack.enter_context(open_video(Path(request.video).expanduser()))
            callbacks = replace(callbacks, on_frame=video.add)
            given = [Layer("--video", {"env_config.render_mode": "rgb_array"}), *given]
        most_envs = 1 if request.steps or request.video else math.ceil(episodes)
        spec, own = _resolve(policy, given, most_envs=most_envs)
        assignments = [own]
        if request.against is not None:
            if own.spaces is None:
                raise UsageError("a match is between saved runs. Give a run or a checkpoint.")
            records = copy_runs([request.against], trust=is_trusted_by(given))
            [opponent] = load_opponents([request.against], records, stored=False, key="against")
            assignments = arrange_match(own, opponent)
        stack.enter_context(limiting_threads())
        async with _start_evaluator(spec, request) as evaluator:
            return await evaluator.play(assignments, callbacks, episodes=episodes, steps=steps)


@asynccontextmanager
async def open_evaluator(
    policy: Any,
    *,
    episodes: int = DEFAULT_EPISODES,
    explore: bool | None = None,
    on_scores: _OnScores | None = None,
    **settings: Any,
) -> AsyncIterator["PolicyEvaluator"]:
    """Yield an evaluator that plays `episodes` episodes at each call, and tells `on_scores`.

    `policy` is a run or a checkpoint, whose settings `settings` override; or a policy object.
    """
    given = [Layer("the arguments", settings)]
    request = Request(episodes=episodes, explore=explore)
    if isinstance(policy, str | os.PathLike):
        _, policy = open_checkpoint(policy, given)
    spec, assignment = _resolve(policy, given, most_envs=int(episodes))
    async with _start_evaluator(spec, request) as evaluator:
        yield PolicyEvaluator(evaluator, assignment, episodes, on_scores)


class PolicyEvaluator:
    """What `open_evaluator` yields: it evaluates one policy again and again.

    Each call plays the same starts on new envs, so nothing is left over from the one before.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        assignment: PolicyAssignment,
        episodes: int,
        on_scores: _OnScores | None,
    ) -> None:
        self.episodes = 0
        """How many it has played, in all calls."""
        self._evaluator = evaluator
        self._assignment = assignment
        self._episodes_per_call = episodes
        self._on_scores = on_scores
        self._lock = anyio.Lock()

    async def evaluate(self, weights: Mapping[str, Array] | None = None) -> Scores:
        """Play the policy, with these weights from now on, and tell `on_scores`."""
        async with self._lock:
            assignment = self._assignment if weights is None else self._with_weights(weights)
            scores = await self._evaluator.play(
                [assignment], Callbacks(), episodes=self._episodes_per_call
            )
            self._assignment = assignment
            self.episodes += len(scores.returns)
        if self._on_scores:
            result = self._on_scores(scores)
            if inspect.isawaitable(result):
                await result
        return scores

    def _with_weights(self, weights: Any) -> PolicyAssignment:
        if not isinstance(weights, Mapping) or self._assignment.weights.keys() - weights.keys():
            raise UsageError(
                f"these are not the policy's weights: {weights!r:.80}. Give a dict of arrays, "
                "such as load_policy(checkpoint).weights."
            )
        return replace(self._assignment, weights=dict(weights))


@asynccontextmanager
async def _start_evaluator(spec: RunSpec, request: Request) -> AsyncIterator[Evaluator]:
    explore = spec.settings.eval.explore if request.explore is None else request.explore
    max_steps = math.inf if request.steps else spec.settings.eval.max_steps
    with raising_causes() if spec.settings.debug else nullcontext():
        async with open_fork_server(modules_to_preload(spec.recipe.source)) as forks:
            yield Evaluator(spec=spec, forks=forks, explore=explore, max_steps=max_steps)


def open_checkpoint(
    source: str | os.PathLike[str], given: Sequence[Layer]
) -> tuple[Path, Checkpoint]:
    """Read a checkpoint, and check that the code that it names is trusted.

    If `source` is a run's folder, the `env_config` is the one in its `config.yaml`.
    """
    path, checkpoint = checkpoints.locate(source)
    config = Path(source).expanduser() / CONFIG
    if config.is_file():
        settings = checkpoint.settings
        env_config = read_config(config).nested().get("env_config", settings["env_config"])
        checkpoint = replace(checkpoint, settings=settings | {"env_config": env_config or {}})
    check_checkpoint(path, checkpoint, TO_PLAY, overriding(given), trust=is_trusted_by(given))
    return path, checkpoint


def _resolve(
    policy: Checkpoint | Any, given: Sequence[Layer], *, most_envs: int
) -> tuple[RunSpec, PolicyAssignment]:
    """Return the envs' spec and the policy's assignment, for a checkpoint or a policy object."""
    if isinstance(policy, Checkpoint):
        spec = _resolve_for_checkpoint(policy, given, most_envs=most_envs)
        return spec, _assignment_of(policy, spec, given)
    spec = _resolve_for_object(check_policy(policy), given, most_envs=most_envs)
    assigned = assignments_for(policy)
    if _brings_its_env(policy, given):
        assigned = _attributes_to_set(policy.assigned, spec, given) | assigned
    return spec, PolicyAssignment(spaces=None, policy=spec.policy, weights={}, assigned=assigned)


def _assignment_of(
    checkpoint: Checkpoint, spec: RunSpec, given: Sequence[Layer]
) -> PolicyAssignment:
    """Return a checkpoint's assignment, with the attributes that training had set in its envs."""
    attributes = _attributes_to_set(checkpoint.assigned, spec, given)
    return PolicyAssignment.of(checkpoint, spec.policy, attributes)


def _attributes_to_set(assigned: Assignments, spec: RunSpec, given: Sequence[Layer]) -> Assignments:
    """Return those of training's attributes that no key of `env_config`, given now, outranks."""
    env_config = merge(given).get("env_config") or {}
    attributes = assigned if spec.settings.eval.attributes else {}
    return {name: values for name, values in attributes.items() if name not in env_config}


def _brings_its_env(policy: Any, given: Sequence[Layer]) -> bool:
    """Say whether a policy object is to be played as its run would be."""
    return isinstance(policy, TrainedPolicy) and merge(given).get("env") is None


def _resolve_for_object(policy: Any, given: Sequence[Layer], *, most_envs: int) -> RunSpec:
    layers = SettingLayers(given=given, suggested=[settings_for(policy)])
    if _brings_its_env(policy, given):
        stored = {key: policy.settings[key] for key in _OF_THE_ENV if key in policy.settings}
        run, trust = checkpoints.run_of(policy.source), is_trusted_by(given)
        check_trust(run, stored, ("env", "wrappers"), overriding(given), trust=trust)
        stored["eval.max_steps"] = _step_limit(policy.settings, policy.recent)
        layers = replace(layers, stored=Layer("the policy's run", stored))
    factory = registry.Component(partial(UserPolicy, policy), "policy")
    adjust = partial(_with_most_envs, most_envs)
    return resolve(layers, Settings, env=find_env(layers), policy=factory, adjust=adjust)


def settings_for_evaluation(checkpoint: Checkpoint) -> Layer:
    """Return a checkpoint's settings, as an evaluation takes them."""
    stored = checkpoint.settings | {
        "record": None,  # Evaluation is not to mix its episodes with those that training recorded.
        "eval.max_steps": _step_limit(checkpoint.settings, checkpoint.metrics["recent"]),
    }
    if stored["device"] != "cpu":  # The host that trained it may have had GPUs that this one lacks.
        stored["device"] = "auto"
    return Layer("the checkpoint", stored)


def _step_limit(settings: Mapping[str, Any], recent: dict[str, Any]) -> int:
    return step_limit(settings["eval"].get("max_steps", EvalSettings().max_steps), recent)


def _resolve_for_checkpoint(
    checkpoint: Checkpoint, given: Sequence[Layer], *, most_envs: int
) -> RunSpec:
    layers = SettingLayers(given=given, stored=settings_for_evaluation(checkpoint))
    asked = merge(given)

    def adjust(settings: Settings) -> Settings:
        _refuse_changes(checkpoint.settings, settings, asked)
        return _with_most_envs(most_envs, settings)

    policy = policy_class(checkpoint, asked.get("algo"))
    spec = resolve(layers, Settings, env=find_env(layers), policy=policy, adjust=adjust)
    return replace(spec, seed=spec.settings.seed or 0)


def _with_most_envs(most: int, settings: Settings) -> Settings:
    return settings.model_copy(update={"envs": min(settings.envs or USUAL_ENVS, most)})


def _refuse_changes(stored: dict[str, Any], settings: Settings, asked: dict[str, Any]) -> None:
    """Refuse settings that only training could change."""
    trained = {key: stored[key] for key in ("model", "learn")}
    now = {"model": settings.model.model_dump(), "learn": settings.learn}
    for name, _, _ in differences(trained, now):
        if name not in ("model.temperature", "model.encoder", *OF_LEARNING_ONLY):
            raise UsageError(f"'{name}' is not a setting that evaluation can change. Leave it out.")
    for key in (asked.get("eval") or {}).keys() - {"explore", "attributes", "max_steps"}:
        if settings.eval.model_dump()[key] != stored.get("eval", {}).get(key):
            raise UsageError(
                f"eval.{key} is for training. Here, give episodes, seed or env_config."
            )
    for key in {"policy_map", "policies"} & asked.keys():
        if settings.model_dump()[key] != stored.get(key):
            raise UsageError(
                f"evaluation keeps the checkpoint's {key}. Leave it out, or use --against."
            )
