"""`evaluate` and `open_evaluator`: play a policy on the supervised workers that training uses."""

import logging
import math
import numbers
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from asyncrl.actors import open_fork_server
from asyncrl.config import registry
from asyncrl.config.layers import Layer, SettingLayers, check, differences, merge, overriding
from asyncrl.config.resolve import find_env, resolve
from asyncrl.config.schema import USUAL_ENVS, EvalSettings, Settings
from asyncrl.config.sources import read_config
from asyncrl.config.specs import RunSpec
from asyncrl.data.episode_files import EpisodeFolder
from asyncrl.data.scores import Score, step_limit
from asyncrl.errors import UsageError, import_extra
from asyncrl.rollouts.evaluator import Arena, Audience, Evaluator, Scores
from asyncrl.rollouts.matches import PolicyAssignment, contest
from asyncrl.rollouts.user_policy import UserPolicy, assignments_for, check_policy, settings_for
from asyncrl.runtime.placement import modules_to_preload, sharing_cores
from asyncrl.storage import checkpoints
from asyncrl.storage.layout import CONFIG
from asyncrl.storage.load_policy import check_checkpoint, policy_class
from asyncrl.storage.trust import TO_PLAY

log = logging.getLogger("asyncrl")

DEFAULT_EPISODES = 10


@dataclass(frozen=True)
class Request:
    """The arguments of `evaluate` that are not settings."""

    episodes: int | None = None
    steps: int | None = None
    explore: bool | None = None
    against: str | os.PathLike[str] | None = None
    out: str | os.PathLike[str] | None = None
    video: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name, count in (("episodes", self.episodes), ("steps", self.steps)):
            if count is not None and not (
                isinstance(count, numbers.Real) and count % 1 == 0 and not count < 1
            ):
                raise UsageError(f"{name} can't be {count!r}: give a whole number of at least 1.")


async def evaluate(
    checkpoint: str | os.PathLike[str],
    *,
    episodes: int | None = None,
    steps: int | None = None,
    explore: bool | None = None,
    against: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    video: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Scores:
    """Play `episodes` episodes (by default 10), or `steps` steps of one env if those end sooner.

    Actions are greedy unless `explore`, or the run stored that. `against` is "random" or another
    checkpoint, `out` a folder for the episodes, and `video` a file for a film of them. `settings`
    override the run's.
    """
    request = Request(episodes, steps, explore, against, out, video)
    return await play(checkpoint, [Layer("the arguments", settings)], request)


async def play(
    source: str | os.PathLike[str],
    given: Sequence[Layer],
    request: Request,
    on_score: Callable[[Score], None] = lambda score: None,
    on_progress: Callable[[str], None] = log.info,
) -> Scores:
    """`evaluate`, for settings in layers. `on_score` hears of each episode, in order."""
    steps = request.steps or math.inf
    episodes = request.episodes or (math.inf if request.steps else DEFAULT_EPISODES)
    checkpoint = _open_checkpoint(source, given)
    audience = Audience(on_score, on_progress=on_progress)
    if request.out is not None:
        audience = replace(audience, folder=EpisodeFolder(request.out))
    with ExitStack() as stack:
        if request.video is not None:
            open_video = import_extra("asyncrl.rollouts.video", "video").open_video
            video_file = stack.enter_context(open_video(Path(request.video).expanduser()))
            audience = replace(audience, on_frame=video_file.add)
            given = [Layer("--video", {"env_config.render_mode": "rgb_array"}), *given]
        is_alone = request.steps or request.video
        plan = _resolve(checkpoint, given, most_envs=1 if is_alone else math.ceil(episodes))
        assignments = [own := _assignment(checkpoint, plan, given)]
        if request.against is not None:
            registration = contest(checkpoint, plan.policy, request.against, trust=_trusts(given))
            assignments = [
                replace(assignment, assigned=own.assigned) for assignment in registration
            ]
        stack.enter_context(sharing_cores())
        async with _open_arena(plan, request) as arena:
            return await arena.play(assignments, episodes, steps, audience)


@asynccontextmanager
async def open_evaluator(
    policy: Any,
    *,
    episodes: int = DEFAULT_EPISODES,
    explore: bool | None = None,
    on_scores: Callable[[Scores], Awaitable[None] | None] | None = None,
    **settings: Any,
) -> AsyncIterator[Evaluator]:
    """Yield an evaluator that plays `episodes` episodes at each call, and tells `on_scores`.

    `policy` is a run or a checkpoint, whose settings `settings` override; or a policy object.
    """
    given, request = [Layer("the arguments", settings)], Request(episodes, explore=explore)
    if isinstance(policy, str | os.PathLike):
        checkpoint = _open_checkpoint(policy, given)
        plan = _resolve(checkpoint, given, most_envs=int(episodes))
        assignment = _assignment(checkpoint, plan, given)
    else:
        plan = _resolve_for_object(check_policy(policy), given, most_envs=int(episodes))
        assignment = PolicyAssignment(None, plan.policy, {}, assigned=assignments_for(policy))
    async with _open_arena(plan, request) as arena:
        yield Evaluator(arena, assignment, episodes, on_scores)


@asynccontextmanager
async def _open_arena(plan: RunSpec, request: Request) -> AsyncIterator[Arena]:
    explore = plan.settings.eval.explore if request.explore is None else request.explore
    async with open_fork_server(modules_to_preload(plan.recipe.source)) as forks:
        longest = math.inf if request.steps else plan.settings.eval.max_steps
        yield Arena(plan, forks, explore, longest=longest)


def _open_checkpoint(
    source: str | os.PathLike[str], given: Sequence[Layer]
) -> checkpoints.Checkpoint:
    """Read one that may be played. A run's folder means the `env_config` of its `config.yaml`."""
    path, checkpoint = checkpoints.locate(source)
    if (config := Path(source).expanduser() / CONFIG).is_file():
        shown = read_config(config).nested().get("env_config", checkpoint.settings["env_config"])
        checkpoint = replace(checkpoint, settings=checkpoint.settings | {"env_config": shown or {}})
    check_checkpoint(path, checkpoint, TO_PLAY, overriding(given), trust=_trusts(given))
    return checkpoint


def _trusts(given: Sequence[Layer]) -> bool:
    return check(Settings, {"trust": merge(given).get("trust", False)}, given).trust


def _assignment(
    checkpoint: checkpoints.Checkpoint, plan: RunSpec, given: Sequence[Layer]
) -> PolicyAssignment:
    """A key of `env_config` that is given now outranks an attribute of that name."""
    asked = merge(given).get("env_config") or {}
    attributes = checkpoint.assigned if plan.settings.eval.attributes else {}
    kept = {name: values for name, values in attributes.items() if name not in asked}
    return PolicyAssignment.of(checkpoint, plan.policy, kept)


def _resolve_for_object(policy: Any, given: Sequence[Layer], most_envs: int) -> RunSpec:
    here = Layer("a policy object", {"inference.place": "main"})
    layers = SettingLayers(given=[*given, here], suggested=[settings_for(policy)])
    maker = registry.Component(partial(UserPolicy, policy), "policy")
    adjust = partial(_with_most_envs, most_envs)
    return resolve(layers, Settings, env=find_env(layers), policy=maker, adjust=adjust)


def _resolve(checkpoint: checkpoints.Checkpoint, given: Sequence[Layer], most_envs: int) -> RunSpec:
    most_steps = checkpoint.settings["eval"].get("max_steps", EvalSettings().max_steps)
    stored = checkpoint.settings | {
        "record": None,  # Evaluation is not to mix its episodes with those that training recorded.
        "eval.max_steps": step_limit(most_steps, checkpoint.metrics["recent"]),
    }
    layers = SettingLayers(given=given, stored=Layer("the checkpoint", stored))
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
        if name not in ("model.temperature", "model.encoder"):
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
