"""Extend a resolved spec for training: its replay, evaluation and sinks, and what is stored."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from gymnasium.wrappers import FrameStackObservation

from asyncrl.algorithms.settings import SourceFactory, value_at
from asyncrl.config import limits, names, registry
from asyncrl.config.cluster_schema import GUEST_ROLES
from asyncrl.config.layers import Layer, SettingLayers
from asyncrl.config.opponents import name_opponents
from asyncrl.config.registry import Component
from asyncrl.config.resolve import env_preset, resolve
from asyncrl.config.schema import CONFIG_VERSION, EvalSettings, Settings
from asyncrl.config.specs import RunSpec, TrainingSpec
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.errors import UsageError
from asyncrl.replay.buffer import Buffer
from asyncrl.replay.buffer_source import BufferSource
from asyncrl.replay.demonstrations import DemonstrationSource
from asyncrl.replay.hindsight import HindsightSource
from asyncrl.replay.joint import PolicyReplay, build_source
from asyncrl.replay.source import ExperienceSource, SourceOptions, SourceTraits
from asyncrl.stats.metrics import AVERAGES, RATING, SUCCESS_RATE
from asyncrl.stats.stop import metric_of

_MAX_ROWS = 1 << 28
_LEAST_WINDOW = 20
_METRICS_OF_ENVS = {"env_steps", "iterations", "episodes", *AVERAGES, SUCCESS_RATE}
_OF_ONE_INVOCATION = {"dir", "restore", "trust", "time_limit", "debug"}
_MAY_HOLD_CODE = {
    *("env", "env_config", "wrappers", "algo", "sinks", "eval", "replay", "policy_map", "record"),
    *("self_play", "reset_options"),
}


def resolve_training(
    layers: SettingLayers, env: Component | None, algorithm: Component
) -> TrainingSpec:
    """Call `resolve`, add what only training needs, and refuse settings that don't go together.

    With no `env`, simulators must call in, or the algorithm must learn from logged episodes alone.
    """
    spec = resolve(
        layers, Settings, env=env, algorithm=algorithm, adjust=partial(_with_usual_metric, layers)
    )
    settings = spec.settings
    _check_hosts(settings, algorithm)
    _check_evaluation(settings, layers)

    eval_env = None
    if settings.eval.env is not None:
        is_stored = layers.is_stored("eval.env")
        eval_env = registry.find_env(settings.eval.env, stored=is_stored, key="eval.env")
    sinks = [registry.find_sink(sink, stored=layers.is_stored("sinks")) for sink in settings.sinks]
    buffer = None
    if settings.replay.factory:
        is_stored = layers.is_stored("replay.factory")
        buffer = registry.find_replay(settings.replay.factory, stored=is_stored)
    writer = None
    if settings.record.writer is not None:
        is_stored = layers.is_stored("record.writer")
        writer = registry.find_writer(settings.record.writer, stored=is_stored)
    window = settings.window or max(_LEAST_WINDOW, settings.envs)

    own = spec  # This host's part of the run.
    if settings.launcher or env is None:
        own = replace(spec, workers=0, settings=settings.model_copy(update={"envs": 0}))
    source = choose_source(own, buffer)()
    traits = source.traits
    _check_additions(settings, algorithm, source)
    _check_source(settings, algorithm, traits)
    if settings.simulators.listen:
        _check_simulators(settings, algorithm, traits)
    if env is None:
        _check_without_env(settings, traits)
    limits.check_network(settings)
    stored = _stored_settings(
        spec, eval_env=eval_env, sinks=sinks, buffer=buffer, writer=writer, window=window
    )
    if settings.debug:  # What it changes is for this invocation alone.
        usual = Layer("the defaults", {"debug": False, "seed": spec.seed})
        stored = resolve_training(
            replace(layers, given=[*layers.given, usual]), env, algorithm
        ).stored
    return TrainingSpec(
        **vars(own),
        takes_many_agents=traits.keeps_order or _is_plain_buffer(source),
        traits=traits,
        buffer=buffer,
        eval_recipe=_eval_recipe(settings, layers, env, eval_env) if env else spec.recipe,
        sinks=sinks,
        window=window,
        stored=stored,
        launched_workers=spec.workers - own.workers,
        launched_envs=settings.envs if settings.launcher else 0,
    )


def _with_usual_metric(layers: SettingLayers, settings: Settings) -> Settings:
    """Choose the best of self-play by its rating, unless there is something better to go by."""
    evaluation = settings.eval
    stored = SettingLayers(given=(), stored=layers.stored)
    was_usual = _usual_metric(
        stored.value("eval.every_steps"),
        stored.value("self_play.pool"),
        stored.value("eval.against"),
    )
    is_given = SettingLayers(given=layers.given).value("eval.metric") is not None
    if is_given or stored.value("eval.metric") not in (None, was_usual):
        return settings
    metric = _usual_metric(evaluation.every_steps, settings.self_play.pool, evaluation.against)
    return settings.model_copy(update={"eval": evaluation.model_copy(update={"metric": metric})})


def _usual_metric(every_steps: int | None, pool: int | None, against: Any) -> str:
    """Return the `eval.metric` of a run whose user has chosen none."""
    return RATING if every_steps and pool and not against else EvalSettings().metric


def choose_source(spec: RunSpec, buffer: Component | None) -> SourceFactory:
    """Have the algorithm's `Settings` choose its experience source, given the run's options."""
    settings = spec.settings
    replay = settings.replay
    options = SourceOptions(
        envs=settings.envs,
        eval_envs=settings.constant_eval_envs,
        seed=derive_seed(spec.seed, "replay"),
        deterministic=settings.deterministic,
        capacity=replay.capacity,
        eval_capacity=replay.eval_capacity,
        selector=replay.selector,
        alpha=replay.alpha,
        beta=partial(value_at, replay.beta),
        frames=count_frames(spec),
        make_buffer=buffer.value if buffer else Buffer,
        report_batches=settings.report.batches,
        report_length=settings.report.length,
        has_memory=settings.model.memory != "none",
        hindsight=replay.hindsight,
        demonstrations=tuple(replay.demonstrations),
        demonstration_share=replay.demonstration_share,
    )
    assert spec.learn is not None
    return spec.learn.experience_source(options)


def source_for_spaces(
    spec: RunSpec, buffer: Component | None
) -> Callable[[Spaces], ExperienceSource[Any]]:
    """Return what builds the run's experience source, once its spaces are known."""
    assert spec.learn is not None
    settings = spec.settings
    usual = PolicyReplay(choose_source(spec, buffer), settings.model.critic_state)
    own = {}
    for name, policy in settings.policies.items():
        model = settings.model.model_copy(update=policy.model)
        own_spec = replace(
            spec,
            settings=settings.model_copy(update={"model": model}),
            learn=type(spec.learn)(**settings.learn | policy.learn),
        )
        own[name] = PolicyReplay(choose_source(own_spec, buffer), model.critic_state)
    return partial(build_source, usual, own)


def count_frames(spec: RunSpec) -> int:
    """Return how many frames an observation stacks: as set, or as the outermost wrapper says."""
    if spec.settings.replay.frames:
        return spec.settings.replay.frames
    if not spec.recipe.wrappers:
        return 1
    wrapper, arguments = spec.recipe.wrappers[-1]
    # Padding with an observation of the user's own can't be made again from the rows.
    if wrapper is FrameStackObservation and isinstance(arguments.get("padding_type", ""), str):
        return int(arguments.get("stack_size", 1))
    return 1


def _eval_recipe(
    settings: Settings, layers: SettingLayers, env: Component, eval_env: Component | None
) -> EnvRecipe:
    """Return the recipe of the evaluation envs, which get the same wrappers as the others."""
    if eval_env is None:
        beneath = settings.env_config
    else:
        beneath = env_preset(eval_env, settings.vectorize).values.get("env_config", {})
    evaluating = settings.model_copy(update={"env_config": beneath | settings.eval.env_config})
    wrappers = registry.find_wrappers(settings, stored=layers.is_stored("wrappers"))
    return registry.make_recipe(eval_env or env, evaluating, wrappers)


def _stored_settings(
    spec: RunSpec,
    *,
    eval_env: Component | None,
    sinks: list[Component],
    buffer: Component | None,
    writer: Component | None,
    window: int,
) -> dict[str, Any]:
    """Return the settings as plain data, with code by its name and with what was worked out."""
    settings = spec.settings
    assert spec.algorithm is not None
    record_dir = settings.record.dir.expanduser().absolute() if settings.record.dir else None
    counts_workers = settings.env is not None and settings.envs and settings.vectorize != "async"
    values = {
        **settings.model_dump(exclude=_OF_ONE_INVOCATION | _MAY_HOLD_CODE),
        "version": CONFIG_VERSION,
        "env": spec.code_names.get("env"),
        "env_config": settings.env_config,
        "reset_options": settings.reset_options,
        "wrappers": spec.code_names.get("wrappers", []),
        "algo": spec.algorithm.name,
        "model": settings.model.model_dump() | {"encoder": spec.code_names["model.encoder"]},
        "policy_map": settings.policy_map,
        "sinks": [sink.name for sink in sinks],
        "self_play": dict(settings.self_play)
        | {"opponents": name_opponents(settings.self_play.opponents)},
        "eval": dict(settings.eval)
        | {"env": _name_of(eval_env), "against": name_opponents(settings.eval.against)},
        "replay": {
            **settings.replay.model_dump(exclude={"keep", "factory"}),
            "factory": _name_of(buffer),
        },
        "record": dict(settings.record) | {"dir": record_dir, "writer": _name_of(writer)},
        "stop": settings.limits,
        "seed": spec.seed,
        "workers": spec.workers if counts_workers else settings.workers,
        "window": window,
    }
    return dict(
        names.storable({key: values[key] for key in Settings.model_fields if key in values})
    )


def _name_of(component: Component | None) -> str | None:
    return component.name if component else None


def _is_plain_buffer(source: object) -> bool:
    """Say whether a source stores only the envs' own rows, as they are, in a buffer."""
    has_additions = isinstance(source, HindsightSource | DemonstrationSource)
    return isinstance(source, BufferSource) and not has_additions


def _check_source(settings: Settings, algorithm: Component, traits: SourceTraits) -> None:
    if settings.deterministic and not traits.keeps_order:
        raise UsageError(
            f"{algorithm.name} learns at its own pace while its envs act, so its runs can't be "
            "deterministic. Leave that out; seed still gives every generator its start."
        )
    if settings.envs * traits.unroll > _MAX_ROWS:
        raise UsageError(f"envs times learn.unroll is over {_MAX_ROWS:,} rows. Lower either.")


def _check_additions(settings: Settings, algorithm: Component, source: object) -> None:
    for key, kind in (("hindsight", HindsightSource), ("demonstrations", DemonstrationSource)):
        if getattr(settings.replay, key) and not isinstance(source, kind):
            raise UsageError(
                f"{algorithm.name} has no replay buffer that can use replay.{key}. Choose an "
                "off-policy algorithm, such as xqc or dqn."
            )


def _check_simulators(settings: Settings, algorithm: Component, traits: SourceTraits) -> None:
    if traits.digests:
        raise UsageError(
            f"{algorithm.name} learns where its envs act, and not from rows, so simulators can't "
            "feed it. Use another algorithm, such as ppo or xqc."
        )
    if settings.replay.hindsight:
        raise UsageError(
            "replay.hindsight calls each env's compute_reward, and simulators can't be called. "
            "Leave out one or the other."
        )
    if settings.deterministic:
        raise UsageError("simulators come and go, so a run that has them can't be deterministic.")
    if settings.simulators.spaces and settings.env is not None:
        raise UsageError("the env already gives the spaces. Leave out simulators.spaces, or env.")


def _check_without_env(settings: Settings, traits: SourceTraits) -> None:
    needing_an_env: dict[str, object] = {
        "eval_envs": settings.eval_envs,
        "eval.env": settings.eval.env,
        "launcher": settings.launcher,
        "listen": settings.listen,
    }
    if settings.simulators.listen:
        needing_an_env["statistics"] = settings.statistics
        needing_an_env["monitor"] = any(settings.monitor.model_dump().values())
    elif traits.needs_envs:
        raise UsageError(registry.NO_ENV)
    else:
        needing_an_env |= {
            "wrappers": settings.wrappers,
            "eval.every_steps": settings.eval.every_steps,
        }
        for name in settings.limits:
            needing_an_env[f"stop.{name}"] = metric_of(name) in _METRICS_OF_ENVS
    for name, is_given in needing_an_env.items():
        if is_given:
            raise UsageError(f"{name} needs an env. Name one with --env, or leave that out.")


def _check_evaluation(settings: Settings, layers: SettingLayers) -> None:
    if not settings.eval.every_steps:
        usual = EvalSettings()
        for key in ("episodes", "seed", "metric", "goal", "against"):
            is_changed = getattr(settings.eval, key) != getattr(usual, key)
            if is_changed and not layers.is_stored(f"eval.{key}"):
                raise UsageError(
                    f"eval.{key} does nothing without eval.every_steps. Give that too."
                )
        return
    can_share_envs = settings.envs and not (settings.deterministic or settings.launcher)
    if not (settings.eval_envs or can_share_envs or settings.evaluates_on_simulators):
        why = "would make it unrepeatable" if settings.deterministic else "are on other hosts"
        raise UsageError(
            f"eval.every_steps takes turns with the training envs, which here {why}. Give it "
            "copies of its own, as with --set eval_envs=2."
        )


def _check_hosts(settings: Settings, algorithm: Component) -> None:
    if settings.deterministic and (settings.listen or settings.launcher):
        raise UsageError("guests come and go, so a run that has them can't be deterministic.")
    for role in GUEST_ROLES:
        if getattr(settings, role).place == "guest" and not settings.listen:
            raise UsageError(f"{role}.place=guest needs a guest to join. Give --listen too.")
    if settings.launcher and (settings.envs == 0 or settings.workers == 0):
        raise UsageError("the launcher places workers and their envs. Give at least 1 of each.")
    if settings.learners > 1 and not registry.declared(algorithm, "shares_batches"):
        raise UsageError(
            f"{algorithm.name} can't share a batch among learners. Leave learners at 1, or for "
            "an agent of your own, see docs/clusters.md."
        )
