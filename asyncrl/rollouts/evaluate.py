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
from asyncrl.config.layers import Layer, check, differences, merge, overriding
from asyncrl.config.monitoring import resolve_watch
from asyncrl.config.presets import env_preset
from asyncrl.config.resolve import Plan, choose, count_workers
from asyncrl.config.schema import USUAL_ENVS, EvalSettings, Settings
from asyncrl.config.sources import read_config
from asyncrl.data.episode_files import EpisodeFolder
from asyncrl.data.scores import Score, step_limit
from asyncrl.data.seeds import seed_or_random
from asyncrl.errors import UsageError, import_extra
from asyncrl.rollouts.evaluator import Arena, Audience, Evaluator, Scores
from asyncrl.rollouts.matches import PolicyAssignment, contest
from asyncrl.rollouts.user_policy import UserPolicy, assignments_for, check_policy, settings_for
from asyncrl.runtime.placement import modules_to_preload, sharing_cores
from asyncrl.storage import checkpoints
from asyncrl.storage.layout import CONFIG
from asyncrl.storage.load_policy import algorithm_finder, check_checkpoint, policy_class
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
        env, plan = _plan(checkpoint, given, most_envs=1 if is_alone else math.ceil(episodes))
        assignments = [own := _assignment(checkpoint, plan, given)]
        if request.against is not None:
            registration = contest(checkpoint, plan.policy, request.against, trust=_trusts(given))
            assignments = [
                replace(assignment, assigned=own.assigned) for assignment in registration
            ]
        stack.enter_context(sharing_cores())
        async with _open_arena(env, plan, request) as arena:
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
        env, plan = _plan(checkpoint, given, most_envs=int(episodes))
        assignment = _assignment(checkpoint, plan, given)
    else:
        env, plan = _plan_for_object(check_policy(policy), given, most_envs=int(episodes))
        assignment = PolicyAssignment(None, plan.policy, {}, assigned=assignments_for(policy))
    async with _open_arena(env, plan, request) as arena:
        yield Evaluator(arena, assignment, episodes, on_scores)


@asynccontextmanager
async def _open_arena(
    env: registry.Component, plan: Plan, request: Request
) -> AsyncIterator[Arena]:
    explore = plan.settings.eval.explore if request.explore is None else request.explore
    async with open_fork_server(modules_to_preload(env)) as forks:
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
    checkpoint: checkpoints.Checkpoint, plan: Plan, given: Sequence[Layer]
) -> PolicyAssignment:
    """A key of `env_config` that is given now outranks an attribute of that name."""
    asked = merge(given).get("env_config") or {}
    attributes = checkpoint.assigned if plan.settings.eval.attributes else {}
    kept = {name: values for name, values in attributes.items() if name not in asked}
    return PolicyAssignment.of(checkpoint, plan.policy, kept)


def _plan_for_object(
    policy: Any, given: Sequence[Layer], most_envs: int
) -> tuple[registry.Component, Plan]:
    env = registry.find_env((values := merge(given)).get("env"), stored=False)
    here = Layer("a policy object", {"inference.place": "main"})
    layers = [Layer("the preset", env_preset(env, values)), settings_for(policy), *given, here]
    settings = check(Settings, merge(layers), layers)
    settings = settings.model_copy(update={"envs": min(settings.envs or USUAL_ENVS, most_envs)})
    recipe = registry.make_recipe(env, settings, registry.find_wrappers(settings, stored=False))
    seed = seed_or_random(settings.seed)
    maker, workers = (
        registry.Component(partial(UserPolicy, policy), "policy"),
        count_workers(settings),
    )
    return env, Plan(settings, seed, workers, recipe, maker, watch=resolve_watch(settings))


def _plan(
    checkpoint: checkpoints.Checkpoint, given: Sequence[Layer], most_envs: int
) -> tuple[registry.Component, Plan]:
    # Evaluation is not to mix its episodes with those that training recorded.
    stored = Layer("the checkpoint", checkpoint.settings | {"record": None})
    most_steps = checkpoint.settings["eval"].get("max_steps", EvalSettings().max_steps)
    limit = {"eval.max_steps": step_limit(most_steps, checkpoint.metrics["recent"])}
    layers, asked = [stored, Layer("the checkpoint", limit), *given], merge(given)
    settings = check(Settings, merge(layers), layers)
    trained = {key: checkpoint.settings[key] for key in ("model", "learn")}
    for name, _, _ in differences(
        trained, {"model": settings.model.model_dump(), "learn": settings.learn}
    ):
        if name not in ("model.temperature", "model.encoder"):
            raise UsageError(f"'{name}' is not a setting that evaluation can change. Leave it out.")
    for key in (asked.get("eval") or {}).keys() - {"explore", "attributes", "max_steps"}:
        if settings.eval.model_dump()[key] != checkpoint.settings.get("eval", {}).get(key):
            raise UsageError(
                f"eval.{key} is for training. Here, give episodes, seed or env_config."
            )
    for key in {"policy_map", "policies"} & asked.keys():
        if settings.model_dump()[key] != checkpoint.settings.get(key):
            raise UsageError(
                f"evaluation keeps the checkpoint's {key}. Leave it out, or use --against."
            )
    settings = settings.model_copy(update={"envs": min(settings.envs or USUAL_ENVS, most_envs)})
    settings = registry.with_encoder(settings, stored=choose("model.encoder", stored, given)[1])[0]
    name, is_stored = choose("env", stored, given)
    env = registry.find_env(name, stored=is_stored)
    wrappers = registry.find_wrappers(settings, stored=choose("wrappers", stored, given)[1])
    recipe = registry.make_recipe(env, settings, wrappers)
    policy = policy_class(checkpoint, asked.get("algo"))
    seed, workers = settings.seed or 0, count_workers(settings)
    finder, watch = algorithm_finder(checkpoint, asked.get("algo")), resolve_watch(settings)
    return env, Plan(settings, seed, workers, recipe, policy, watch=watch, find_algorithm=finder)
