"""Turn the settings that name code, such as `env` and `algo`, into the objects that they stand for.

Each comes with the name to store. A stored name may have been written by anyone, so it is
followed only to a class of the right kind, or to a function of the user's own that makes an env.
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

_ENV, _AGENT = ("reset", "step"), ("learn", "weights", "save", "load")
_POLICY = ("initial_state", "act", "set_weights")
AnySettings = TypeVar("AnySettings", bound=Settings)


@dataclass(frozen=True)
class Component:
    value: Any
    name: str


class LoadedLater:
    """Returns a class when it is called. Another process imports nothing for it until then."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return partial, (pickle.loads, cloudpickle.dumps(self._value))
        except Exception as error:  # Which matters only if it is called.
            return partial, (_refuse_to_load, repr(error))


def _refuse_to_load(reason: str) -> None:
    raise UsageError(f"algo can't be sent to a worker ({reason}). Set inference.place=main.")


def find_env(env: Any, *, stored: bool, key: str = "env", to_factory: bool = True) -> Component:
    """Return a registered spec, or a factory.

    `to_factory` says whether a stored name may be followed to a function that makes an env.
    """
    if env is None:
        raise UsageError("no env was given. Name one, as in --env CartPole-v1.")
    if isinstance(env, EnvSpec):
        registered = gymnasium.registry.get(env.id) is env
        return Component(portable(env), env.id if registered else names.unnamed(env.id))
    if isinstance(env, ModuleType):
        return _from_module(key, env, env.__name__, stored=stored)
    if not isinstance(env, str) or names.is_unnamed(env):
        if not isinstance(env, type) and all(hasattr(env, method) for method in _ENV):
            raise UsageError("env is an instance, but copies are needed. Give a class or a lambda.")
        return _find(key, env, _ENV, stored=stored, to_factory=to_factory)
    home, colon, name = env.strip().rpartition(":")
    if colon and hasattr(module := _load_module(key, home, stored=stored), name.partition(".")[0]):
        if not isinstance(getattr(module, name, None), ModuleType):
            return _find(key, env.strip(), _ENV, stored=stored, to_factory=to_factory)
        inner = getattr(module, name).__name__
        return find_env(inner, stored=stored, key=key, to_factory=to_factory)
    if name.startswith("ALE/") or (not _registered(name) and _may_be_atari(name)):
        _register_atari()
    if not _registered(name):  # A package may declare what registers its namespace.
        for plugin in entry_points(group="gymnasium.envs", name=name.partition("/")[0]):
            if callable(register := plugin.load()):
                register()
    if spec := _registered(name):
        return Component(portable(spec), names.absolute(home + colon + spec.id))
    if found := pettingzoo_lookup.find_id(name):
        return Component(found[0], names.absolute(home + colon + found[1]))
    if not colon and (holder := pettingzoo_lookup.find_module(name)):
        return _from_module(key, holder, name, stored=stored)
    known = [*gymnasium.registry, *pettingzoo_lookup.ids()]
    if colon:
        known += [key for key, value in vars(names.load_module(home)).items() if callable(value)]
    remedy = f"If a package or a script registers it, name that too, as in --env module:{name}."
    hint = suggest(name, known, otherwise="Check its name.") + ("" if colon else f" {remedy}")
    raise UsageError(f"unknown env '{env}'. {hint}{pettingzoo_lookup.remedy(name)}")


def find_wrappers(settings: Settings, *, stored: bool) -> list[tuple[Component, dict[str, Any]]]:
    """Each is given as `Name` or `{Name: arguments}`. Bare names are ours, or Gymnasium's."""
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
        if isinstance(wrapper, str) and ":" not in wrapper and not names.is_unnamed(wrapper):
            part = _built_in_wrapper(wrapper, is_vector=settings.is_vector)
        else:
            part = _find("wrappers", wrapper, _ENV, stored=stored)
        if settings.is_vector and gymnasium.Wrapper in getattr(part.value, "__mro__", ()):
            raise UsageError(
                f"the wrapper {part.name} can't apply to a native vector env. Use a "
                "gymnasium.vector.VectorWrapper, or vectorize=sync."
            )
        found.append((part, dict(arguments or {})))
    return found


def find_algorithm(algo: Any, *, stored: bool) -> Component:
    """Return the learner's class or factory. A built-in one imports torch."""
    if isinstance(algo, str) and ":" not in algo and not names.is_unnamed(algo):
        if (name := algo.strip().lower()) not in BUILT_IN:
            raise UsageError(f"unknown algorithm '{algo}'. {suggest(algo, BUILT_IN)}")
        home, _, attribute = BUILT_IN[name].partition(":")
        return Component(getattr(import_module(home), attribute), name)
    part = _find("algo", algo, _AGENT, stored=stored)
    for half, methods in ((part.value, _AGENT), (policy_of(part).value, _POLICY)):
        missing = [method for method in methods if not hasattr(half, method)]
        if missing and isinstance(half, type):
            raise UsageError(
                f"algo {part.name} is not an agent class: {names.name_of(half)} has no "
                f"{missing[0]} method. See docs/agents.md for what it needs."
            )
    return replace(part, name={v: k for k, v in BUILT_IN.items()}.get(part.name, part.name))


async def load_algorithm(algo: Any, stored: bool) -> Component:
    """`find_algorithm`, without blocking the event loop while torch is imported."""
    find = partial(find_algorithm, "ppo" if algo is None else algo, stored=stored)
    if algo is None or str(algo).lower() in BUILT_IN:
        return await anyio.to_thread.run_sync(find)
    return find()  # A user's module may need the main thread.


def declared(algorithm: Component, name: str, default: Any = None) -> Any:
    """Return an optional attribute of an algorithm's class, or of its factory."""
    maker = algorithm.value
    return getattr(
        maker, name, getattr(maker.func, name, default) if isinstance(maker, partial) else default
    )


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
    if (model := settings.model).encoder is None:
        return settings, None
    if names.has_unnamed(model.encoder_config):
        raise UsageError("model.encoder_config held an object that can't be stored. Give it again.")
    part = _find("model.encoder", model.encoder, ("forward", "state_dict"), stored=stored)
    model = model.model_copy(update={"encoder": part.value})
    return settings.model_copy(update={"model": model}), part.name


def find_sink(sink: Any, *, stored: bool) -> Component:
    if isinstance(sink, str) and sink.strip().lower() == "tensorboard":
        return Component(import_extra("asyncrl.stats.tensorboard", "tensorboard").TensorBoard, sink)
    return _find("sinks", sink, ("write",), stored=stored)


def find_writer(writer: Any, *, stored: bool) -> Component:
    """Return what makes a writer of episodes. Envs share an object, so none is to close it."""
    if not isinstance(writer, type) and hasattr(writer, "write"):
        name = names.unnamed(type(writer).__name__)
        return Component(lambda: SimpleNamespace(write=writer.write), name)
    if not isinstance(writer, type | str | partial):
        raise UsageError("record.writer has no write method. Give an object or a class with one.")
    return _find("record.writer", writer, ("write",), stored=stored)


def find_replay(factory: Any, *, stored: bool) -> Component:
    return _find("replay.factory", factory, ("add", "sample"), stored=stored)


def policy_of(algorithm: Component) -> Component:
    """Return what makes the algorithm's acting half. A method named `policy` is not that."""
    policy = declared(algorithm, "policy")
    return (
        Component(policy, names.name_of(policy))
        if isinstance(policy, type | partial)
        else algorithm
    )


def algorithm_finder(name: Any, *, stored: bool) -> Callable[[], Any]:
    """Return what finds the learner's class, for the few policies that turn out to need it."""
    return partial(_algorithm_class, name, stored)


def _algorithm_class(name: Any, stored: bool) -> Any:
    return find_algorithm(name, stored=stored).value


def find_policy(name: str) -> Component:
    """Follow the name of a policy's class that a checkpoint holds."""
    return _find("algo", name, _POLICY, stored=True)


def make_recipe(
    env: Component, settings: Settings, wrappers: list[tuple[Component, dict[str, Any]]]
) -> EnvRecipe:
    config = settings.env_config
    if settings.is_vector and settings.faults.crash_reward is not None:
        raise UsageError(
            "a native vector env fails as a whole, so no action can be given faults.crash_reward. "
            "Leave that out, or use vectorize=sync."
        )
    for key, value in (("env_config", config), ("wrappers", [args for _, args in wrappers])):
        if names.has_unnamed(value):
            raise UsageError(f"{key} held an object that can't be stored. Give {key} again.")
    label = env.name.rpartition(":")[2].removeprefix("<unnamed ").removesuffix(">")
    layers = tuple((part.value, arguments) for part, arguments in wrappers)
    recipe = EnvRecipe(
        label,
        env.value,
        config,
        layers,
        pickle_registry(),
        settings.is_vector,
        mask=settings.model.mask,
        raw_returns=settings.raw_returns,
        check_env=settings.check_env,
    )
    return recipe.with_module_values()


def _from_module(key: str, module: ModuleType, name: str, *, stored: bool) -> Component:
    """Its functions are followed from a stored name only if it has PettingZoo's `raw_env` class."""
    raw = getattr(module, "raw_env", None)
    is_standard = _is_class_with(raw, _ENV)
    if (maker := getattr(module, "parallel_env", None) or getattr(module, "env", raw)) is None:
        raise UsageError(
            f"the module {name} has no parallel_env, env or raw_env. Name the env in it, as in "
            f"{name}:Name."
        )
    if stored and not is_standard:
        return _find(key, names.unnamed(name), _ENV, stored=True)
    whole = str(Path(name).expanduser().resolve()) if name.endswith(".py") else name
    return Component(maker, whole if is_standard else names.unnamed(name))


def _may_be_atari(name: str) -> bool:
    """The older ids, such as `PongNoFrameskip-v4` and `Pong-v4`, have no namespace."""
    return "NoFrameskip-v" in name or (name.endswith(("-v0", "-v4")) and _has_atari())


def _has_atari() -> bool:
    return bool(find_spec("ale_py") and find_spec("cv2"))


def _register_atari() -> None:
    if not _has_atari():
        raise UsageError(f"Atari games need ale-py and OpenCV. {how_to_install('atari')}")
    import_module("ale_py")


def _built_in_wrapper(name: str, *, is_vector: bool) -> Component:
    if name in OWN_WRAPPERS:
        return Component(OWN_WRAPPERS[name], name)
    homes = ["gymnasium.wrappers.vector"] * is_vector + ["gymnasium.wrappers"]
    for home in homes:
        if name in import_module(home).__all__:
            return Component(names.load_object(f"{home}:{name}"), name)
    known = [*OWN_WRAPPERS, *import_module(homes[0]).__all__]
    raise UsageError(f"unknown wrapper '{name}'. {suggest(name, known)}")


def _find(
    key: str, given: Any, methods: tuple[str, ...], *, stored: bool, to_factory: bool = False
) -> Component:
    again = _how_to_give(key)
    if names.is_unnamed(given):
        raise UsageError(
            f"this run's {key} is {given}: it has no class name to import. "
            f"Give it again, with {again}."
        )
    if stored and isinstance(given, str):
        _load_module(key, given.rpartition(":")[0], stored=True)
    value = names.load_object(given) if isinstance(given, str) else given
    if not callable(value):
        raise UsageError(f"{key} should name a class or a function, but {given!r} is neither.")
    is_followed = _is_class_with(value, methods) or (to_factory and _is_env_factory(value))
    if stored and not is_followed:
        raise UsageError(
            f"the stored name {given} is not a class with {' and '.join(methods)} methods, so it "
            f"is not followed. If you trust it, give it again, with {again}."
        )
    if not isinstance(given, str):
        return Component(value, names.name_of(value, is_factory=is_followed))
    return Component(value, names.absolute(given) if is_followed else names.unnamed(given))


def _is_class_with(value: Any, methods: tuple[str, ...]) -> bool:
    return isinstance(value, type) and all(hasattr(value, method) for method in methods)


def _is_env_factory(value: Any) -> bool:
    """Say whether `value` is a function of the user's own, whose code names what makes an env."""
    if not (isinstance(value, FunctionType) and is_users_module(value.__module__)):
        return False
    used = value.__code__.co_names
    named = [value.__globals__.get(name) for name in used]
    modules = [each for each in named if isinstance(each, ModuleType)]
    named += [vars(module).get(name) for module in modules for name in used]
    return any(
        each is gymnasium.make or each is gymnasium.make_vec or _is_class_with(each, _ENV)
        for each in named
    )


def _load_module(key: str, name: str, *, stored: bool) -> ModuleType:
    try:
        return names.load_module(name)
    except UsageError as error:
        if not stored:
            raise
        remedy = f"If this run's {key} has moved, give it again, with {_how_to_give(key)}."
        raise UsageError(f"{error} {remedy}") from error


def _how_to_give(key: str) -> str:
    return "--env or env=" if key == "env" else f"--set {key}=... or {key.partition('.')[0]}="


def _registered(name: str) -> EnvSpec | None:
    """Look up an id; with no version, the newest."""
    versions = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == name]
    newest = max(versions, key=lambda spec: spec.version or 0, default=None)
    return gymnasium.registry.get(name, newest)
