"""Turn the settings that name code, such as `env` and `algo`, into the objects they stand for.

Each `find_` function takes a name or the object itself, and returns a `Component`: the object, with
the name to store. `stored` says that the name comes from a run's files or a guest's head, and not
from the user. Anyone may have written it then, so it is followed only to a class of the right kind,
or to a function in the user's own files, for an env. Whether its module may be imported at all is
decided earlier, in `storage/trust.py`.
"""

import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar, cast

import anyio
import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec

from asyncrl.algorithms import BUILT_IN
from asyncrl.algorithms.settings import LearnSettings, OnPolicySettings, SequenceSettings
from asyncrl.config import names, pettingzoo_lookup
from asyncrl.config.schema import Settings
from asyncrl.envs.module_state import is_users_module
from asyncrl.envs.recipe import EnvRecipe, pickle_registry, portable
from asyncrl.envs.wrappers import OWN_WRAPPERS
from asyncrl.errors import UsageError, how_to_install, import_extra, suggest

# The methods by which a class is known to be of each kind.
_ENV_METHODS = ("reset", "step")
_AGENT_METHODS = ("learn", "weights", "save", "load")
_POLICY_METHODS = ("initial_state", "act", "set_weights")
# Each needs the extra of the same name.
_BUILT_IN_SINKS = {
    "mlflow": "asyncrl.stats.mlflow:MLflow",
    "tensorboard": "asyncrl.stats.tensorboard:TensorBoard",
    "wandb": "asyncrl.stats.wandb:WeightsAndBiases",
}
AnySettings = TypeVar("AnySettings", bound=Settings)
NO_ENV = "no env was given. Name one, as in --env CartPole-v1."


@dataclass(frozen=True)
class Component:
    """A piece of code that a setting names, such as an env, an algorithm or a wrapper."""

    value: Any
    """The class or factory, or for a registered env its spec."""
    name: str
    """The name to store, or the mark `<unnamed ...>` if it can't be found again by one."""


class LoadedLater:
    """A callable that returns a class. Another process imports nothing for it until it calls it."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return partial, (pickle.loads, cloudpickle.dumps(self._value))
        except Exception as error:  # That matters only if the class is asked for.
            return partial, (_refuse_to_load, repr(error))


def _refuse_to_load(reason: str) -> None:
    raise UsageError(f"algo can't be sent to a worker ({reason}). Set inference.place=main.")


def find_env(env: Any, *, stored: bool, key: str = "env", to_factory: bool = True) -> Component:
    """Find an env's registered spec or its factory, given an id, a name, a module or either one.

    `key` is the setting to name in errors. `to_factory` says whether a stored name may be followed
    to a function in the user's own files.
    """
    if env is None:
        raise UsageError(NO_ENV)
    if isinstance(env, EnvSpec):
        is_registered = gymnasium.registry.get(env.id) is env
        return Component(portable(env), env.id if is_registered else names.unnamed(env.id))
    if isinstance(env, ModuleType):
        return _env_in_module(key, env, env.__name__, stored=stored)
    if not isinstance(env, str) or names.is_unnamed(env):
        if not isinstance(env, type) and all(hasattr(env, method) for method in _ENV_METHODS):
            raise UsageError("env is an instance, but copies are needed. Give a class or a lambda.")
        return _find(key, env, _ENV_METHODS, stored=stored, to_factory=to_factory)

    module_name, colon, name = env.strip().rpartition(":")
    if colon:
        # After the colon comes an attribute of the module, or else an id that importing registers.
        module = _load_module(key, module_name, stored=stored)
        if hasattr(module, name.partition(".")[0]):
            attribute = getattr(module, name, None)
            if isinstance(attribute, ModuleType):
                return find_env(attribute.__name__, stored=stored, key=key, to_factory=to_factory)
            return _find(key, env.strip(), _ENV_METHODS, stored=stored, to_factory=to_factory)
    by_id = _find_env_id(name, prefix=module_name + colon)
    if by_id:
        return by_id
    if not colon:
        env_module = pettingzoo_lookup.find_module(name)
        if env_module:
            return _env_in_module(key, env_module, name, stored=stored)
    raise _unknown_env(env)


def _find_env_id(name: str, *, prefix: str) -> Component | None:
    """Look up an id in Gymnasium's registry, and then in PettingZoo's.

    `prefix` is the `module:` that came before it, if any, which is to be stored with it.
    """
    if name.startswith("ALE/") or (not _registered_spec(name) and _may_be_atari(name)):
        _register_atari()
    if not _registered_spec(name):  # A package may declare what registers its namespace.
        for plugin in entry_points(group="gymnasium.envs", name=name.partition("/")[0]):
            register = plugin.load()
            if callable(register):
                register()
    spec = _registered_spec(name)
    if spec:
        return Component(portable(spec), names.absolute(prefix + spec.id))
    found = pettingzoo_lookup.find_id(name)
    if found:
        factory, full_id = found
        return Component(factory, names.absolute(prefix + full_id))
    return None


def _unknown_env(env: str) -> UsageError:
    """Return the error for a name that led to no env, with the nearest name and any remedy."""
    module_name, colon, name = env.strip().rpartition(":")
    known = [*gymnasium.registry, *pettingzoo_lookup.ids()]
    if colon:
        module = names.load_module(module_name)
        known += [key for key, value in vars(module).items() if callable(value)]
    hint = suggest(name, known, otherwise="Check its name.")
    if not colon:
        hint += f" If a package or a script registers it, name that too, as in --env module:{name}."
    return UsageError(f"unknown env '{env}'. {hint}{pettingzoo_lookup.remedy(name)}")


def find_wrappers(settings: Settings, *, stored: bool) -> list[tuple[Component, dict[str, Any]]]:
    """Find each of the setting `wrappers`, and return it with its arguments, innermost first.

    Each is given as `Name` or `{Name: arguments}`. Bare names are ours, or Gymnasium's.
    """
    found = []
    for wrapper in settings.wrappers:
        arguments: Any = None
        if isinstance(wrapper, Mapping) and len(wrapper) == 1:
            [(wrapper, arguments)] = wrapper.items()
        if isinstance(wrapper, Mapping) or not isinstance(arguments, Mapping | None):
            raise UsageError(
                "each of wrappers should be a name, or one name with its arguments, as in "
                "[ClipAction, {TimeLimit: {max_episode_steps: 200}}]."
            )
        if _is_bare_name(wrapper):
            component = _built_in_wrapper(wrapper, is_vector=settings.is_vector)
        else:
            component = _find("wrappers", wrapper, _ENV_METHODS, stored=stored)
        if settings.is_vector and gymnasium.Wrapper in getattr(component.value, "__mro__", ()):
            raise UsageError(
                f"the wrapper {component.name} can't apply to a native vector env. Use a "
                "gymnasium.vector.VectorWrapper, or vectorize=sync."
            )
        found.append((component, dict(arguments or {})))
    return found


def find_algorithm(algo: Any, *, stored: bool) -> Component:
    """Find the learner's class or factory. A built-in one imports torch."""
    if _is_bare_name(algo):
        name = algo.strip().lower()
        if name not in BUILT_IN:
            raise UsageError(f"unknown algorithm '{algo}'. {suggest(algo, BUILT_IN)}")
        module_name, _, attribute = BUILT_IN[name].partition(":")
        return Component(getattr(import_module(module_name), attribute), name)
    algorithm = _find("algo", algo, _AGENT_METHODS, stored=stored)
    policy = policy_of(algorithm)
    for kind, methods in ((algorithm.value, _AGENT_METHODS), (policy.value, _POLICY_METHODS)):
        missing = [method for method in methods if not hasattr(kind, method)]
        if missing and isinstance(kind, type):
            raise UsageError(
                f"algo {algorithm.name} is not an agent class: {names.name_of(kind)} has no "
                f"{missing[0]} method. See docs/agents.md for what it needs."
            )
    short_names = {path: name for name, path in BUILT_IN.items()}
    return replace(algorithm, name=short_names.get(algorithm.name, algorithm.name))


async def load_algorithm(algo: Any, stored: bool) -> Component:
    """Find an algorithm, by default PPO, without blocking the event loop on torch's import."""
    find = partial(find_algorithm, "ppo" if algo is None else algo, stored=stored)
    if algo is None or str(algo).lower() in BUILT_IN:
        return await anyio.to_thread.run_sync(find)
    return find()  # A user's module may need the main thread.


def declared(algorithm: Component, name: str, default: Any = None) -> Any:
    """Return an optional attribute of an algorithm's class, or of its factory."""
    factory = algorithm.value
    if isinstance(factory, partial):
        default = getattr(factory.func, name, default)
    return getattr(factory, name, default)


def learn_schema(algorithm: Component, learn: Any = None) -> type[LearnSettings]:
    """Return the class that checks an algorithm's section `learn`, and chooses its replay.

    An agent that declares no `Settings` is on-policy, unless `learn` gives it a train ratio.
    """
    has_ratio = isinstance(learn, Mapping) and "train_ratio" in learn
    schema = declared(algorithm, "Settings", SequenceSettings if has_ratio else OnPolicySettings)
    is_settings = isinstance(schema, type) and issubclass(schema, LearnSettings)
    if not is_settings or inspect.isabstract(schema):
        raise UsageError(
            f"{algorithm.name}.Settings must be a subclass of OnPolicySettings, DigestSettings, "
            "TransitionSettings or SequenceSettings."
        )
    return cast(type[LearnSettings], schema)


def with_encoder(settings: AnySettings, *, stored: bool) -> tuple[AnySettings, str | None]:
    """Return settings in which `model.encoder` is a class or a function, and its name."""
    model = settings.model
    if model.encoder is None:
        return settings, None
    if names.has_unnamed(model.encoder_config):
        raise UsageError("model.encoder_config held an object that can't be stored. Give it again.")
    component = _find("model.encoder", model.encoder, ("forward", "state_dict"), stored=stored)
    model = model.model_copy(update={"encoder": component.value})
    return settings.model_copy(update={"model": model}), component.name


def find_sink(sink: Any, *, stored: bool) -> Component:
    """Find a built-in sink or tracker by its name, or a class or factory of the user's."""
    if not _is_bare_name(sink):
        return _find("sinks", sink, ("write",), stored=stored)
    name = sink.strip().lower()
    if name not in _BUILT_IN_SINKS:
        hint = suggest(name, _BUILT_IN_SINKS)
        raise UsageError(f"unknown sink '{sink}'. {hint} One of your own is named as module:Name.")
    module_name, _, attribute = _BUILT_IN_SINKS[name].partition(":")
    return Component(getattr(import_extra(module_name, name), attribute), sink)


def find_writer(writer: Any, *, stored: bool) -> Component:
    """Find what makes a writer of episodes.

    If an object is given, the envs share it, so each gets only its `write` and none can close it.
    """
    if not isinstance(writer, type) and hasattr(writer, "write"):
        name = names.unnamed(type(writer).__name__)
        return Component(lambda: SimpleNamespace(write=writer.write), name)
    if not isinstance(writer, type | str | partial):
        raise UsageError("record.writer has no write method. Give an object or a class with one.")
    return _find("record.writer", writer, ("write",), stored=stored)


def find_script(script: Any, *, stored: bool, key: str) -> Component:
    """Find the class of a scripted opponent, which the setting `key` gives."""
    component = _find(key, script, ("act",), stored=stored)
    if not _is_class_with(component.value, ("act",)):
        raise UsageError(f"the opponent {component.name} is not a class with an act method.")
    return component


def find_replay(factory: Any, *, stored: bool) -> Component:
    """Find the class or function that the setting `replay.factory` names."""
    return _find("replay.factory", factory, ("add", "sample"), stored=stored)


def policy_of(algorithm: Component) -> Component:
    """Return what makes an algorithm's policy: its attribute `policy`, or else the class itself.

    A method named `policy` doesn't count.
    """
    policy = declared(algorithm, "policy")
    if isinstance(policy, type | partial):
        return Component(policy, names.name_of(policy))
    return algorithm


def algorithm_finder(name: Any, *, stored: bool) -> Callable[[], Any]:
    """Return what finds the learner's class, for the few policies that turn out to need it."""
    return partial(_algorithm_class, name, stored)


def _algorithm_class(name: Any, stored: bool) -> Any:
    return find_algorithm(name, stored=stored).value


def find_policy(name: str) -> Component:
    """Follow the name of a policy's class that a checkpoint holds."""
    return _find("algo", name, _POLICY_METHODS, stored=True)


def make_recipe(
    env: Component, settings: Settings, wrappers: list[tuple[Component, dict[str, Any]]]
) -> EnvRecipe:
    """Return the recipe by which any process can build this env, within its wrappers."""
    config = settings.env_config
    if settings.is_vector and settings.faults.crash_reward is not None:
        raise UsageError(
            "a native vector env fails as a whole, so no action can be given faults.crash_reward. "
            "Leave that out, or use vectorize=sync."
        )
    if settings.is_vector and settings.reset_options is not None:
        raise UsageError(
            "a native vector env resets its copies by itself, with no options. Leave out "
            "reset_options, or use vectorize=sync."
        )
    arguments = {
        "env_config": config,
        "reset_options": settings.reset_options,
        "wrappers": [own for _, own in wrappers],
    }
    for key, value in arguments.items():
        if names.has_unnamed(value):
            raise UsageError(f"{key} held an object that can't be stored. Give {key} again.")
    label = env.name.rpartition(":")[2].removeprefix("<unnamed ").removesuffix(">")
    recipe = EnvRecipe(
        name=label,
        source=env.value,
        config=config,
        wrappers=tuple((wrapper.value, arguments) for wrapper, arguments in wrappers),
        reset_options=settings.reset_options,
        registry=pickle_registry(),
        is_vector=settings.is_vector,
        mask=settings.model.mask,
        raw_returns=settings.raw_returns,
        check_env=settings.check_env,
        with_state=settings.uses_env_state,
    )
    return recipe.with_module_values()


def _env_in_module(key: str, module: ModuleType, name: str, *, stored: bool) -> Component:
    """Find the factory in a module of PettingZoo's form: `parallel_env`, `env` or `raw_env`.

    Its functions are followed from a stored name only if its `raw_env` is an env's class.
    """
    raw_env = getattr(module, "raw_env", None)
    factory = getattr(module, "parallel_env", None) or getattr(module, "env", raw_env)
    if factory is None:
        raise UsageError(
            f"the module {name} has no parallel_env, env or raw_env. Name the env in it, as in "
            f"{name}:Name."
        )
    if _is_class_with(raw_env, _ENV_METHODS):
        is_file = name.endswith(".py")
        return Component(factory, str(Path(name).expanduser().resolve()) if is_file else name)
    if stored:
        raise _must_be_given_again(key, names.unnamed(name))
    return Component(factory, names.unnamed(name))


def _may_be_atari(name: str) -> bool:
    """Say whether an id may be one of Atari's older ones, such as `Pong-v4`, with no namespace."""
    return "NoFrameskip-v" in name or (name.endswith(("-v0", "-v4")) and _has_atari())


def _has_atari() -> bool:
    return bool(find_spec("ale_py") and find_spec("cv2"))


def _register_atari() -> None:
    if not _has_atari():
        raise UsageError(f"Atari games need ale-py and OpenCV. {how_to_install('atari')}")
    import_module("ale_py")


def _built_in_wrapper(name: str, *, is_vector: bool) -> Component:
    """Find a wrapper by its bare name, among ours and then Gymnasium's."""
    if name in OWN_WRAPPERS:
        return Component(OWN_WRAPPERS[name], name)
    modules = ["gymnasium.wrappers"]
    if is_vector:
        modules.insert(0, "gymnasium.wrappers.vector")
    for module in modules:
        if name in import_module(module).__all__:
            return Component(names.load_object(f"{module}:{name}"), name)
    known = [*OWN_WRAPPERS, *import_module(modules[0]).__all__]
    raise UsageError(f"unknown wrapper '{name}'. {suggest(name, known)}")


def _find(
    key: str, given: Any, methods: tuple[str, ...], *, stored: bool, to_factory: bool = False
) -> Component:
    """Find the class or function that the setting `key` gives, by name or as itself.

    A stored name is followed only to a class with `methods`, or with `to_factory` to a function in
    the user's own files. Anything else may still be given by the user, but is marked as
    unnamed, so that it must be given each time.
    """
    if names.is_unnamed(given):
        raise _must_be_given_again(key, given)
    if stored and isinstance(given, str):
        _load_module(key, given.rpartition(":")[0], stored=True)
    value = names.load_object(given) if isinstance(given, str) else given
    if not callable(value):
        raise UsageError(f"{key} should name a class or a function, but {given!r} is neither.")
    is_safe_to_follow = _is_class_with(value, methods) or (to_factory and _is_users_function(value))
    if stored and not is_safe_to_follow:
        raise UsageError(
            f"the stored name {given} is not a class with {' and '.join(methods)} methods"
            f"{', nor a function in your own files' if to_factory else ''}, so it is not followed. "
            f"If you trust it, give it again, with {_how_to_give(key)}."
        )
    if not isinstance(given, str):
        return Component(value, names.name_of(value, is_factory=is_safe_to_follow))
    return Component(value, names.absolute(given) if is_safe_to_follow else names.unnamed(given))


def _must_be_given_again(key: str, mark: str) -> UsageError:
    return UsageError(
        f"this run's {key} is {mark}: it has no class name to import. "
        f"Give it again, with {_how_to_give(key)}."
    )


def _is_bare_name(value: Any) -> bool:
    """Say whether `value` is a name with no module, as those of built-ins are."""
    return isinstance(value, str) and ":" not in value and not names.is_unnamed(value)


def _is_class_with(value: Any, methods: tuple[str, ...]) -> bool:
    return isinstance(value, type) and all(hasattr(value, method) for method in methods)


def _is_users_function(value: Any) -> bool:
    """Say whether `value` is a function in the user's own files, and not in a library."""
    return isinstance(value, FunctionType) and is_users_module(value.__module__)


def _load_module(key: str, name: str, *, stored: bool) -> ModuleType:
    """Import a module. If its name is stored, an error says how to give the setting again."""
    try:
        return names.load_module(name)
    except UsageError as error:
        if not stored:
            raise
        remedy = f"If this run's {key} has moved, give it again, with {_how_to_give(key)}."
        raise UsageError(f"{error} {remedy}") from error


def _how_to_give(key: str) -> str:
    """Return the flag and the keyword by which the user gives a setting."""
    return "--env or env=" if key == "env" else f"--set {key}=... or {key.partition('.')[0]}="


def _registered_spec(name: str) -> EnvSpec | None:
    """Look up an id in Gymnasium's registry. With no version, it means the newest."""
    versions = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == name]
    newest = max(versions, key=lambda spec: spec.version or 0, default=None)
    return gymnasium.registry.get(name, newest)
