"""Resolve layers of settings into a plan: every value decided, and every name found."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncrl.actors.platform import granted_cpus
from asyncrl.algorithms.settings import (
    DigestSettings,
    OnPolicySettings,
    Section,
    SequenceSettings,
    TransitionSettings,
)
from asyncrl.config import limits, names, registry
from asyncrl.config.cluster_schema import GUEST_ROLES, MAX_WORKERS
from asyncrl.config.layers import Layer, check, flatten, merge, source_of
from asyncrl.config.monitoring import resolve_watch
from asyncrl.config.presets import env_preset, preset
from asyncrl.config.registry import Component
from asyncrl.config.schema import CONFIG_VERSION, Settings
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.seeds import seed_or_random
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.envs.watch import WatchSpec
from asyncrl.errors import UsageError

_MAX_THREADS = 4  # By default. Dense networks of ordinary size only get slower with more.
_MAX_ROWS = 1 << 28
_NAMING_CODE = (
    "env",
    "algo",
    "wrappers",
    "env_config",
    "sinks",
    "eval",
    "replay",
    "policy_map",
    "record",
)


@dataclass(frozen=True)
class Plan:
    settings: Settings
    seed: int
    workers: int
    recipe: EnvRecipe
    policy: Component
    watch: WatchSpec = field(default=WatchSpec(), kw_only=True)
    find_algorithm: Callable[[], Any] | None = field(default=None, kw_only=True)
    """As in an `AgentSpec`."""

    @property
    def uses_processes(self) -> bool:
        """Whether envs are kept out of this process. A head may have only evaluation envs."""
        return self.workers > 0 or (not self.settings.envs and self.settings.workers != 0)

    @property
    def most_threads(self) -> int:
        """How many threads the learner may try, or 0 if its count is to stay as it is."""
        settings = self.settings
        is_fixed = settings.learner.threads or settings.deterministic or settings.device != "cpu"
        return 0 if is_fixed else min(granted_cpus(), _MAX_THREADS)

    def agent(self, seed: int) -> AgentTemplate:
        settings = self.settings
        threads = settings.learner.threads or min(granted_cpus() - self.workers, _MAX_THREADS)
        # Sums split across threads round differently, so the count must not depend on `workers`.
        if settings.deterministic:
            threads = settings.learner.threads or 1
        model = settings.model.model_dump()
        return AgentTemplate(
            model,
            settings.learn,
            seed,
            settings.device,
            max(threads, 1),
            budget=settings.limits.get("steps", settings.limits.get("env_steps")),
            find_algorithm=self.find_algorithm,
        )


@dataclass(frozen=True)
class TrainingPlan(Plan):
    algorithm: Component
    learn: OnPolicySettings | DigestSettings | TransitionSettings | SequenceSettings
    """The section `learn`, as the algorithm's `Settings`."""
    eval_recipe: EnvRecipe
    replay: Component | None
    sinks: list[Component]
    window: int
    stored: dict[str, Any]
    """The settings as `config.yaml` and checkpoints hold them."""
    launched: tuple[int, int] = (0, 0)
    """The workers and envs that a launcher places. They are then none of this host's own."""


def choose(key: str, stored: Layer, given: Sequence[Layer]) -> tuple[Any, bool]:
    """Return the value of a setting, by its dotted name, and whether it is a stored one."""
    if (value := dict(flatten(merge(given))).get(key)) is not None:
        if key in ("env", "algo") and isinstance(value, int | float | list):
            where = source_of((key,), given)
            raise UsageError(f"'{key}'{where} can't be {value!r:.80}: it should be one name.")
        return value, False
    value = dict(flatten(stored.nested())).get(key)
    return value, value is not None


def plan_training(
    env: Component,
    algorithm: Component,
    stored: Layer,
    given: Sequence[Layer],
    suggested: Sequence[Layer] = (),
) -> TrainingPlan:
    """Lay `given` over what the folder has `stored`, the preset and the defaults."""
    settings, learn = _lay_settings(env, algorithm, stored, given, suggested)
    _check_hosts(settings, algorithm)

    def is_stored(key: str) -> bool:
        return choose(key, stored, given)[1]

    settings, encoder = registry.with_encoder(settings, stored=is_stored("model.encoder"))
    wrappers = registry.find_wrappers(settings, stored=is_stored("wrappers"))
    recipe = registry.make_recipe(env, settings, wrappers)
    eval_env, eval_config = None, settings.eval.env_config
    if settings.eval.env is None:
        eval_config = settings.env_config | eval_config
    else:
        eval_env = registry.find_env(
            settings.eval.env, stored=is_stored("eval.env"), key="eval.env"
        )
        eval_config = env_preset(eval_env, dict(settings)).get("env_config", {}) | eval_config
    evaluating = settings.model_copy(update={"env_config": eval_config})
    eval_recipe = registry.make_recipe(eval_env or env, evaluating, wrappers)
    sinks = [registry.find_sink(sink, stored=is_stored("sinks")) for sink in settings.sinks]
    factory = settings.replay.factory
    replay = factory and registry.find_replay(factory, stored=is_stored("replay.factory"))
    record, writer_is_stored = settings.record, is_stored("record.writer")
    watch = resolve_watch(settings, stored=writer_is_stored)
    writer = (
        None
        if record.writer is None
        else registry.find_writer(record.writer, stored=writer_is_stored)
    )
    _check_evaluation(settings, is_stored)
    seed = seed_or_random(settings.seed)
    workers, window = count_workers(settings), settings.window or max(20, settings.envs)
    resolved = {
        **settings.model_dump(exclude={"dir", "restore", "trust", "time_limit", *_NAMING_CODE}),
        "version": CONFIG_VERSION,
        "sinks": [sink.name for sink in sinks],
        "eval": dict(settings.eval) | {"env": eval_env and eval_env.name},
        "replay": settings.replay.model_dump(exclude={"keep", "factory"})
        | {"factory": replay and replay.name},
        "model": settings.model.model_dump() | {"encoder": encoder},
        "record": dict(record)
        | {
            "dir": record.dir and record.dir.expanduser().absolute(),
            "writer": writer and writer.name,
        },
        "policy_map": settings.policy_map,
        "env": env.name,
        "env_config": settings.env_config,
        "wrappers": [{part.name: args} if args else part.name for part, args in wrappers],
        "algo": algorithm.name,
        "stop": settings.limits,
        "seed": seed,
        "workers": workers if settings.envs and settings.vectorize != "async" else settings.workers,
        "window": window,
    }
    ordered = {key: resolved[key] for key in Settings.model_fields if key in resolved}
    policy = registry.policy_of(algorithm)
    kept, launched = names.storable(ordered), (0, 0)
    if settings.launcher:
        launched, workers = (workers, settings.envs), 0
        settings = settings.model_copy(update={"envs": 0})
    limits.check_network(settings)
    return TrainingPlan(
        settings,
        seed,
        workers,
        recipe,
        policy,
        algorithm,
        learn,
        eval_recipe,
        replay,
        sinks,
        window,
        kept,
        launched,
        watch=watch,
        find_algorithm=registry.LoadedLater(algorithm.value),
    )


def _lay_settings(
    env: Component,
    algorithm: Component,
    stored: Layer,
    given: Sequence[Layer],
    suggested: Sequence[Layer],
) -> tuple[Settings, Any]:
    """Also return the section `learn`, as the algorithm's `Settings`."""
    usual = preset(env, algorithm, merge([stored, *given]))
    if "env_config" in stored.values:  # That has whatever the preset added when the run began.
        usual = Layer(usual.source, {k: v for k, v in usual.values.items() if k != "env_config"})
    layers = [usual, *suggested, stored, *given]
    values = merge(layers)
    # A stop rule is not added to: a new one is meant instead of the old.
    rules = (merge(group).get("stop") for group in (given, [stored], layers[:1]))
    values["stop"] = next(rule for rule in rules if rule is not None)
    schema = learn_schema(algorithm, values.get("learn"))
    for key in values.keys() & schema.model_fields.keys() - Settings.model_fields.keys():
        raise UsageError(f"unknown setting '{key}'. Did you mean 'learn.{key}'?")
    settings = check(Settings, values, layers)
    learn: Any = check(schema, settings.learn, layers, ("learn",))
    settings = settings.model_copy(update={"learn": learn.model_dump()})
    if settings.deterministic and not isinstance(learn, OnPolicySettings):
        raise UsageError(
            f"{algorithm.name} learns at its own pace while its envs act, so its runs can't be "
            "deterministic. Leave that out; seed still gives every generator its start."
        )
    if settings.envs * learn.unroll > _MAX_ROWS:
        raise UsageError(f"envs times learn.unroll is over {_MAX_ROWS:,} rows. Lower either.")
    return settings, learn


def _check_evaluation(settings: Settings, is_stored: Callable[[str], bool]) -> None:
    has_none_to_lend = settings.deterministic or settings.launcher or not settings.envs
    if settings.eval.every_steps and not settings.eval_envs and has_none_to_lend:
        why = "would make it unrepeatable" if settings.deterministic else "are on other hosts"
        raise UsageError(
            f"eval.every_steps takes turns with the training envs, which here {why}. Give it "
            "copies of its own, as with --set eval_envs=2."
        )
    usual = type(settings.eval)()
    for key in () if settings.eval.every_steps else ("episodes", "seed", "metric", "goal"):
        if getattr(settings.eval, key) != getattr(usual, key) and not is_stored(f"eval.{key}"):
            raise UsageError(f"eval.{key} does nothing without eval.every_steps. Give that too.")


def _check_hosts(settings: Settings, algorithm: Component) -> None:
    has_guests = settings.listen or settings.launcher
    if has_guests and settings.deterministic:
        raise UsageError("guests come and go, so a run that has them can't be deterministic.")
    for role in GUEST_ROLES:
        if getattr(settings, role).place == "guest" and not settings.listen:
            raise UsageError(f"{role}.place=guest needs a guest to join. Give --listen too.")
    if settings.launcher and not (settings.envs and settings.workers != 0):
        raise UsageError("the launcher places workers and their envs. Give at least 1 of each.")
    if settings.learners > 1 and not registry.declared(algorithm, "shares_batches"):
        raise UsageError(
            f"{algorithm.name} can't share a batch among learners. Leave learners at 1, or for "
            "an agent of your own, see docs/clusters.md."
        )


def learn_schema(algorithm: Component, given: Any = None) -> type[Section]:
    """An agent that declares no `Settings` is on-policy, unless it is given a train ratio."""
    has_ratio = isinstance(given, Mapping) and "train_ratio" in given
    schema = registry.declared(
        algorithm, "Settings", SequenceSettings if has_ratio else OnPolicySettings
    )
    kinds = OnPolicySettings, DigestSettings, TransitionSettings, SequenceSettings
    if not (isinstance(schema, type) and issubclass(schema, kinds)):
        raise UsageError(
            f"{algorithm.name}.Settings must be a subclass of OnPolicySettings, DigestSettings, "
            "TransitionSettings or SequenceSettings."
        )
    return schema


def usual_workers() -> int:
    """Return a worker for each CPU but the learner's.

    Of two CPUs, half is too much to keep for a learner that mostly waits for its envs.
    """
    cpus = granted_cpus()
    return cpus - (cpus > 2)


def count_workers(settings: Settings) -> int:
    """Return how many workers to start, which is never more than there are envs."""
    if settings.vectorize == "async":
        if settings.envs + settings.eval_envs > MAX_WORKERS:
            raise UsageError(
                f"vectorize=async starts a process per env, and so allows {MAX_WORKERS:,} envs at "
                "most. Use fewer, or another mode."
            )
        workers = settings.envs
    else:
        default = 1 if settings.is_vector else usual_workers()
        workers = min(default if settings.workers is None else settings.workers, settings.envs)
    if not settings.launcher:
        limits.check_envs(settings, workers)
    return workers
