"""How to build an env, in a form that can be sent to a worker."""

import argparse
import copy
import inspect
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from asyncrl.data.spaces import Spaces
from asyncrl.envs.awaited import adapt_wrappers, has_coroutines
from asyncrl.envs.joint import AgentStates, join_agents
from asyncrl.envs.masks import MaskSetting, add_mask
from asyncrl.envs.module_state import CapturedValue, Place, capture_values, restore_values
from asyncrl.envs.proxy_wrappers import has_many_agents
from asyncrl.envs.raw_rewards import insert_meter
from asyncrl.envs.wrappers import EachAgent
from asyncrl.errors import UsageError, suggest
from asyncrl.secret_values import fill_secrets

Env = gymnasium.Env[Any, Any]
Factory = Callable[..., Any]
_CONFIG_NAMES = ("config", "cfg", "env_config")  # A lone such parameter gets the whole dict.


@dataclass(frozen=True)
class EnvRecipe:
    """Says how to build an env: from a registered spec or a factory, and within which wrappers.

    `config` holds the env's keyword arguments, and each wrapper comes with its own.
    """

    name: str
    source: EnvSpec | Factory
    config: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[tuple[Factory, Mapping[str, Any]], ...] = ()
    reset_options: Mapping[str, Any] | None = None
    registry: Mapping[str, bytes] = field(default_factory=dict)
    """Pickled specs, so that a factory can `gymnasium.make` what its author registered."""
    is_vector: bool = False
    mask: MaskSetting = None
    raw_returns: bool = True
    check_env: bool = True
    """These three are as in the settings: `mask` is `model.mask`."""
    with_state: bool = False
    """Whether any policy has `model.critic_state`."""
    module_values: Mapping[Place, CapturedValue] = field(default_factory=dict)
    """The globals and class attributes that the env's code reads, as the script left them."""

    def with_module_values(self) -> "EnvRecipe":
        """Return this recipe with `module_values` captured from this process.

        An env's module that isn't imported here can't have been changed, and is left out.
        """
        makers = [wrapper for wrapper, _ in self.wrappers]
        entry = self._entry_point()
        if not isinstance(entry, str) or entry.partition(":")[0] in sys.modules:
            with suppress(AttributeError):  # Building the env will say so.
                makers.append(_load(entry))
        return replace(self, module_values=capture_values(makers))

    def register(self) -> None:
        """Give this process the registered envs and the modules' values that the parent has."""
        # The env's module may yet be imported here, and register the same ids again.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        for name in self.registry.keys() - gymnasium.registry.keys():
            with suppress(Exception):  # Like the rest, it may have nothing to do with this run.
                gymnasium.registry[name] = pickle.loads(self.registry[name])
        restore_values(self.module_values)

    def reset_arguments(self) -> dict[str, Any]:
        """Return the keywords for one call of `reset`, besides its seed."""
        if self.reset_options is None:
            return {}
        return {"options": {key: _own_copy(value) for key, value in self.reset_options.items()}}

    def creator(self) -> Any:
        """Return the class or function that makes the env."""
        return _load(self._entry_point())

    def _entry_point(self) -> Any:
        source = self.source
        if not isinstance(source, EnvSpec):
            return source
        if self.is_vector and source.vector_entry_point:
            return source.vector_entry_point
        return source.entry_point

    def build(self, count: int = 1) -> tuple[Any, Any]:
        """Build an env, or a vector of `count`. Return it with the run's wrappers, and without.

        Wrong arguments raise `UsageError`.
        """
        env = None
        try:
            env = bare = self._build_despite_argv(count)
            self._check_interface(env, count)
            for wrapper, arguments in self.wrappers:
                env = wrap(env, wrapper, arguments)
            if has_many_agents(env):
                return join_agents(env, with_state=self.with_state), bare
            if self.raw_returns:
                insert_meter(env)
            return add_mask(adapt_wrappers(env), self.mask, is_vector=self.is_vector), bare
        except BaseException as error:
            with suppress(Exception):
                closing = env.close()  # type: ignore[union-attr]
                if inspect.iscoroutine(closing):
                    closing.close()
            if isinstance(error, gymnasium.error.DependencyNotInstalled):
                raise UsageError(f"{self.name} can't be built: {error}") from error
            raise

    def spaces_of(self, env: Any) -> Spaces:
        """Return the spaces of an env that `build` returned without the run's wrappers."""
        if has_many_agents(env):
            return AgentStates(env).spaces
        if self.is_vector:
            return Spaces(env.single_observation_space, env.single_action_space)
        limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        return Spaces(env.observation_space, env.action_space, time_limit=limit)

    def _build_despite_argv(self, count: int) -> Any:
        """Build the bare env. If it refuses the command line, try again with no arguments."""
        argv = sys.argv
        try:
            for arguments in (argv, argv[:1]):
                sys.argv = arguments
                try:
                    return self._build_bare(count)
                except SystemExit as error:
                    frames = traceback.extract_tb(error.__traceback__)
                    if not any(frame.filename == argparse.__file__ for frame in frames):
                        raise
        finally:
            sys.argv = argv
        raise UsageError(
            f"{self.name} parses the command line as it is built, and needs arguments there. Give "
            "them defaults, or take them as keywords and set them in env_config."
        )

    def _build_bare(self, count: int) -> Any:
        """Build the env without the run's wrappers."""
        source = self.source
        creator = self.creator()
        owner = f"env_config of {self.name}"
        config = {key: _own_copy(fill_secrets(value)) for key, value in self.config.items()}
        size = {"num_envs": count} if self.is_vector else {}
        if self.is_vector and not _takes_num_envs(creator):
            raise UsageError(
                f"{self.name} has no vector entry point: nothing that makes it takes num_envs. "
                "Use vectorize=sync."
            )
        if not isinstance(source, EnvSpec):
            return _call(source, owner, _arguments(source, config | size))
        limit = config.pop("max_episode_steps", source.max_episode_steps)
        config = copy.deepcopy(source.kwargs) | config | size
        if self.is_vector:  # As in `make_vec`, the vector env keeps the time limit itself.
            if limit is not None:
                config["max_episode_steps"] = limit
            return _call(creator, owner, _arguments(creator, config))
        # The checker would raise at an odd `info`. Values are checked as they are copied.
        unchecked = config.pop("disable_env_checker", True)
        spec = replace(source, kwargs=_arguments(creator, config))
        try:
            return gymnasium.make(spec, max_episode_steps=limit, disable_env_checker=unchecked)
        except TypeError:
            _check_arguments(creator, owner, spec.kwargs)
            raise

    def _check_interface(self, env: Any, count: int) -> None:
        """Raise `UsageError` unless `env` is the kind of env that the settings call for."""
        if not self.is_vector and isinstance(env, VectorEnv):
            raise UsageError(f"{self.name} is a vector env. Set vectorize=vector_entry_point.")
        single = "single_" if self.is_vector else ""
        kind = "vector.VectorEnv" if self.is_vector else "Env"
        for needed in (f"{single}observation_space", f"{single}action_space", "reset", "step"):
            if not hasattr(env, needed):
                raise UsageError(
                    f"{self.name} gave a {type(env).__name__}, which has no {needed}. "
                    f"An env must follow the interface of gymnasium.{kind}, or PettingZoo's."
                )
        if self.is_vector and getattr(env, "num_envs", count) != count:
            raise UsageError(
                f"{self.name} gave {env.num_envs} envs where num_envs was {count}. Pass that on."
            )
        if self.is_vector and has_coroutines(env):
            raise UsageError(f"the vector env {self.name} is async. Give a single coroutine env.")


def wrap(env: Any, wrapper: Factory, arguments: Mapping[str, Any]) -> Any:
    """Return `env` in `wrapper`.

    Of an env of many agents, a Gymnasium wrapper that only changes actions wraps each agent.
    """
    owner = f"the wrapper {_name(wrapper)}"
    arguments = fill_secrets(dict(arguments))
    if not (has_many_agents(env) and gymnasium.Wrapper in getattr(wrapper, "__mro__", ())):
        return _call(wrapper, owner, arguments, env)
    if not only_changes_actions(wrapper):
        raise UsageError(
            f"{owner} is for one agent, and this env has many. Use one that takes a PettingZoo env."
        )
    return EachAgent(env, partial(_call, wrapper, owner, arguments))


def only_changes_actions(wrapper: Any) -> bool:
    """Say whether a wrapper has the `step` and `reset` of a plain `ActionWrapper`.

    One with a `reset` of its own may have a memory, too.
    """
    plain = gymnasium.ActionWrapper
    return all(getattr(wrapper, name, None) is getattr(plain, name) for name in ("step", "reset"))


def pickle_registry() -> dict[str, bytes]:
    """Return Gymnasium's registered specs, pickled for a worker.

    Each is pickled on its own, so that loading one imports nothing until it is used.
    """
    pickled = {}
    for name, spec in gymnasium.registry.items():
        with suppress(Exception):  # One that can't travel matters only if it is asked for.
            pickled[name] = cloudpickle.dumps(portable(spec, _PickledCreator.of))
    return pickled


def portable(
    spec: EnvSpec, pack: Callable[[Factory], Factory] = lambda creator: creator
) -> EnvSpec:
    """Return `spec` in a form that a worker can use, with `pack` applied to its callables.

    A worker has no `__main__` of ours to import from, so it is sent such a class itself.
    """
    entries: dict[str, Any] = {}
    for key in ("entry_point", "vector_entry_point"):
        entry = getattr(spec, key)
        if callable(entry) or str(entry).startswith("__main__:"):
            entries[key] = pack(_load(entry))
    return replace(spec, **entries) if entries else spec


@dataclass(frozen=True)
class _PickledCreator:
    """An env's class or factory, which is unpickled only when it is called."""

    creator: bytes

    @classmethod
    def of(cls, creator: Factory) -> Factory:
        return cls(cloudpickle.dumps(creator))

    def __call__(self, **arguments: Any) -> Any:
        return pickle.loads(self.creator)(**arguments)


def _load(entry: Any) -> Any:
    """Return the class or function that an entry point is, or names."""
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _parameters(creator: Factory) -> list[inspect.Parameter]:
    with suppress(ValueError, TypeError):
        return list(inspect.signature(creator).parameters.values())
    return []


def _arguments(creator: Factory, config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` as keywords, or whole if the one parameter is named as RLlib users do."""
    parameters = _parameters(creator)
    if len(parameters) != 1:
        return config
    [only] = parameters
    if only.name not in _CONFIG_NAMES or only.kind is only.VAR_KEYWORD:
        return config
    nested = config.pop(only.name) if isinstance(config.get(only.name), Mapping) else {}
    return {only.name: {**nested, **config}}


def _takes_num_envs(creator: Factory) -> bool:
    """Say whether `creator` can be told how many sub-envs to make."""
    is_single = gymnasium.Env in getattr(creator, "__mro__", ())
    for parameter in _parameters(creator):
        takes_any = parameter.name in _CONFIG_NAMES or parameter.kind is parameter.VAR_KEYWORD
        if parameter.name == "num_envs" or (takes_any and not is_single):
            return True
    return False


def _own_copy(value: Any) -> Any:
    """Copy a setting's containers, so that an env which edits them affects no other."""
    return copy.deepcopy(value) if type(value) in (dict, list) else value


def _call(factory: Factory, owner: str, arguments: Mapping[str, Any], *first: Env) -> Env:
    """Call an env's or a wrapper's factory. `owner` names its arguments in a `UsageError`."""
    try:
        env: Env = factory(*first, **arguments)
    except TypeError:
        _check_arguments(factory, owner, arguments, *first)
        raise
    return env


def _check_arguments(
    factory: Factory, owner: str, arguments: Mapping[str, Any], *first: Env
) -> None:
    """Raise `UsageError` if a `TypeError` came from the call itself, not from within it."""
    try:
        signature = inspect.signature(factory)
    except ValueError:
        return
    try:
        signature.bind(*first, **arguments)
    except TypeError as error:
        known = list(signature.parameters)[len(first) :]
        unknown = [name for name in arguments if name not in known]
        if unknown and not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            hint = suggest(str(unknown[0]), known)
            raise UsageError(f"unknown argument '{unknown[0]}' in {owner}. {hint}") from None
        raise UsageError(f"{owner} is incomplete: {error}. Add it.") from None


def _name(factory: Factory) -> str:
    return str(getattr(factory, "__name__", factory))
