"""`resolve`: the one way from settings to a spec, and the place where presets are applied.

Training, evaluation, samplers, guests, `check` and loaded policies all come through here. Settings
are laid over one another in this order, and the later wins:

1. the defaults in `schema.py`;
2. the algorithm's presets: its `default`, then those for the env's namespace and for the env;
3. the env's own preset, which is the standard preprocessing of an Atari game;
4. what the caller suggests, such as the settings that a policy object needs;
5. what a run has stored;
6. what the user gives, in files, flags or arguments.

`stop` is the exception. It is taken whole from the last layer that has one, and never from 4.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from gymnasium.envs.registration import EnvSpec

from asyncrl.actors.platform import granted_cpus
from asyncrl.algorithms.settings import LearnSettings, TransitionSettings
from asyncrl.config import limits, registry
from asyncrl.config.cluster_schema import MAX_WORKERS
from asyncrl.config.debugging import for_debugging
from asyncrl.config.layers import Layer, SettingLayers, check, merge
from asyncrl.config.monitoring import resolve_watch
from asyncrl.config.policy_settings import check_policies
from asyncrl.config.registry import Component
from asyncrl.config.schema import Settings
from asyncrl.config.specs import RunSpec
from asyncrl.data.seeds import seed_or_random
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.errors import UsageError

Schema = TypeVar("Schema", bound=Settings)

_HINDSIGHT_GAMMA = 0.95
_SELF_PLAY_ENTROPY = 0.05  # With none, a policy that beats its pool is too sure to change again.


def resolve(
    layers: SettingLayers,
    schema: type[Schema],
    *,
    env: Component | EnvRecipe | None,
    algorithm: Component | None = None,
    policy: Component | None = None,
    preset_sections: Collection[str] | None = None,
    adjust: Callable[[Schema], Schema] = lambda settings: settings,
) -> RunSpec[Schema]:
    """Apply the presets beneath `layers`, validate the result, and find the code that it names.

    The caller finds `env` and `algorithm` first, since they choose the presets. A guest gives a
    finished recipe as `env`, and None means that no env will be built. `policy` is by default the
    algorithm's. `preset_sections` limits which of the algorithm's presets apply. `adjust` has the
    last word on the validated settings, as for a count of envs that the caller decides.
    """
    preset_env = env if isinstance(env, Component) else None
    presets = _presets(layers, preset_env, algorithm, preset_sections)
    settings, learn = _merge_and_check(layers, presets, schema, algorithm)
    settings = adjust(for_debugging(settings) if settings.debug else settings)

    settings, encoder = registry.with_encoder(settings, stored=layers.is_stored("model.encoder"))
    code_names: dict[str, Any] = {"model.encoder": encoder}
    if isinstance(env, Component):
        wrappers = registry.find_wrappers(settings, stored=layers.is_stored("wrappers"))
        recipe = registry.make_recipe(env, settings, wrappers)
        code_names |= {"env": env.name, "wrappers": _name_wrappers(wrappers)}
    elif env is None and settings.simulators.listen and settings.env is None:
        wrappers = registry.find_wrappers(settings, stored=layers.is_stored("wrappers"))
        recipe = EnvRecipe("", _no_env, wrappers=tuple((w.value, own) for w, own in wrappers))
        code_names["wrappers"] = _name_wrappers(wrappers)
    else:
        recipe = env or EnvRecipe("", _no_env)
    if policy is None:
        policy = registry.policy_of(algorithm) if algorithm else Component(None, "random")

    trains_on_atari = bool(algorithm and preset_env and _is_atari(preset_env.value))
    return RunSpec(
        settings=settings,
        seed=seed_or_random(settings.seed),
        workers=count_workers(settings, has_busy_learner=trains_on_atari) if env else 0,
        recipe=recipe,
        watch=resolve_watch(settings, stored=layers.is_stored("record.writer")),
        policy=policy,
        algorithm=algorithm,
        learn=learn,
        find_algorithm=_algorithm_finder(layers, algorithm),
        code_names=code_names,
    )


def find_env(layers: SettingLayers) -> Component:
    """Return the env that `layers` name, for `resolve`."""
    return registry.find_env(layers.value("env"), stored=layers.is_stored("env"))


def algorithm_preset(algorithm: Component, env: Component | None) -> Layer:
    """Return an algorithm's settings for an env, with the env's own target as the stop rule.

    They are in the class's attribute `presets`, by the env's id without its version. The built-in
    algorithms read theirs from `algorithms/presets/NAME.yaml`. Only a registered env has an id.
    """
    presets: Mapping[str, Any] = registry.declared(algorithm, "presets", {})
    source = f"the preset for {env.name}" if env else "the preset"
    values: dict[str, Any] = {"stop": {}, **presets.get("default", {})}
    if env is None or not isinstance(env.value, EnvSpec):
        return Layer(source, values)
    spec = env.value
    family = "ALE" if _is_atari(spec) else spec.namespace or ""
    env_id = f"{spec.namespace}/{spec.name}" if spec.namespace else spec.name
    general_first = values, presets.get(family, {}), presets.get(env_id, {})
    values = merge([Layer(source, each) for each in general_first])
    if spec.reward_threshold is not None:
        values["stop"] = {"return": spec.reward_threshold, **values["stop"]}
    return Layer(source, values)


def env_preset(env: Component | None, vectorize: Any = None) -> Layer:
    """Return an Atari game's standard preprocessing. Its rewards are left for learners to clip."""
    if env is None or not _is_atari(env.value):
        return Layer("the preset", {})
    source = f"the preset for {env.name}"
    if getattr(vectorize, "value", vectorize) == "vector_entry_point":  # It preprocesses by itself.
        return Layer(source, {"env_config": {"reward_clipping": False}})
    wrappers = ["AtariPreprocessing", {"FrameStackObservation": {"stack_size": 4}}]
    return Layer(source, {"env_config": {"frameskip": 1}, "wrappers": wrappers})


def usual_workers(*, has_busy_learner: bool = False) -> int:
    """Return a worker for each CPU but the learner's.

    Of two CPUs, half is too much to keep for a learner that mostly waits for its envs.
    """
    cpus = granted_cpus()
    return cpus - 1 if cpus > (1 if has_busy_learner else 2) else cpus


def count_workers(settings: Settings, *, has_busy_learner: bool = False) -> int:
    """Return how many workers to start, which is never more than there are envs."""
    if settings.vectorize == "async":
        if settings.envs + settings.eval_envs > MAX_WORKERS:
            raise UsageError(
                f"vectorize=async starts a process per env, and so allows {MAX_WORKERS:,} envs at "
                "most. Use fewer, or another mode."
            )
        workers = settings.envs
    elif settings.workers is not None:
        workers = min(settings.workers, settings.envs)
    else:
        usual = 1 if settings.is_vector else usual_workers(has_busy_learner=has_busy_learner)
        workers = min(usual, settings.envs)
    if not settings.launcher:
        limits.check_envs(settings, workers)
    return workers


def _name_wrappers(wrappers: list[tuple[Component, dict[str, Any]]]) -> list[Any]:
    return [{each.name: arguments} if arguments else each.name for each, arguments in wrappers]


def _presets(
    layers: SettingLayers,
    env: Component | None,
    algorithm: Component | None,
    sections: Collection[str] | None,
) -> list[Layer]:
    """Return the algorithm's preset, limited to any `sections`, and then the env's."""
    of_algorithm = algorithm_preset(algorithm, env) if algorithm else Layer("the preset", {})
    if sections is not None:
        of_algorithm = _only(sections, of_algorithm)
    presets = [of_algorithm, env_preset(env, layers.value("vectorize"))]
    if "env_config" in layers.stored.values:  # A stored one already includes the presets'.
        return [_only(preset.nested().keys() - {"env_config"}, preset) for preset in presets]
    return presets


def _only(sections: Collection[str], layer: Layer) -> Layer:
    values = {key: value for key, value in layer.nested().items() if key in sections}
    return replace(layer, values=values)


def _merge_and_check(
    layers: SettingLayers, presets: list[Layer], schema: type[Schema], algorithm: Component | None
) -> tuple[Schema, LearnSettings | None]:
    """Merge all the layers and check them. With an algorithm, check `learn` by its `Settings`."""
    in_order = [*presets, *layers.suggested, layers.stored, *layers.given]
    values = merge(in_order)
    # A stop rule is not added to: a new one is meant instead of the old.
    rules = (merge(group).get("stop") for group in (layers.given, [layers.stored], presets))
    values["stop"] = next((rule for rule in rules if rule is not None), {})
    if algorithm is None:
        return check_policies(check(schema, values, in_order), None, in_order), None

    learn_schema = registry.learn_schema(algorithm, values.get("learn"))
    for key in values:
        if key in learn_schema.model_fields and key not in schema.model_fields:
            raise UsageError(f"unknown setting '{key}'. Did you mean 'learn.{key}'?")
    settings = check(schema, values, in_order)
    beneath = _for_hindsight(learn_schema) if settings.replay.hindsight else {}
    if settings.self_play.is_on and "entropy" in learn_schema.model_fields:
        beneath["entropy"] = _SELF_PLAY_ENTROPY
    own = beneath | settings.learn
    if "fit_gamma" in learn_schema.model_fields and _has_chosen_gamma(
        [*presets, layers.stored, Layer("the user", merge(layers.given))]
    ):
        own["fit_gamma"] = False
    learn = check(learn_schema, own, in_order, ("learn",))
    settings = settings.model_copy(update={"learn": learn.model_dump()})
    return check_policies(settings, learn_schema, in_order), learn


def _has_chosen_gamma(layers: list[Layer]) -> bool:
    """Say whether the last layer with `learn.gamma` has it alone, and so means exactly that."""
    for layer in reversed(layers):
        learn = layer.nested().get("learn") or {}
        if "fit_gamma" in learn or "gamma" in learn:
            return "fit_gamma" not in learn
    return False


def _for_hindsight(schema: type[LearnSettings]) -> dict[str, Any]:
    """Return the discount that goals call for, unless the algorithm has chosen its own.

    Such envs charge for each step. Over a long horizon that comes to more than any failure costs,
    so a policy would learn to end its episodes by failing before it could learn to succeed.
    """
    gamma = schema.model_fields.get("gamma")
    is_usual = gamma and gamma.default == TransitionSettings.model_fields["gamma"].default
    return {"gamma": _HINDSIGHT_GAMMA} if is_usual else {}


def _algorithm_finder(
    layers: SettingLayers, algorithm: Component | None
) -> Callable[[], Any] | None:
    """Return what gives the learner's class. That may import torch, so it waits to be called."""
    if algorithm:
        return registry.LoadedLater(algorithm.value)
    if layers.value("algo") is None:
        return None
    return registry.algorithm_finder(layers.value("algo"), stored=layers.is_stored("algo"))


def _is_atari(spec: object) -> bool:
    """Say whether an env is an Atari game, even by an older id such as `PongNoFrameskip-v4`."""
    if not isinstance(spec, EnvSpec):
        return False
    return spec.namespace == "ALE" or str(spec.entry_point).startswith("ale_py.")


def _no_env() -> None:
    """Take the place of an env's factory, in a spec from which no env is built."""
