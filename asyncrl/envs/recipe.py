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
from asyncrl.envs.agent_states import AgentStates
from asyncrl.envs.awaited import adapt_wrappers, has_coroutines
from asyncrl.envs.joint import join_agents
from asyncrl.envs.masks import MaskSetting, add_mask
from asyncrl.envs.module_state import Place, capture_values, restore_values
from asyncrl.envs.proxy_wrappers import has_many_agents
from asyncrl.envs.raw_rewards import insert_meter
from asyncrl.envs.wrappers import EachAgent
from asyncrl.errors import UsageError, suggest
from asyncrl.secret_values import fill_secrets

Env = gymnasium.Env[Any, Any]
Factory = Callable[..., Any]
_WHOLE = ("config", "cfg", "env_config")


@dataclass(frozen=True)
class EnvRecipe:
    """A registered spec or a factory, its keyword arguments, and wrappers with theirs."""

    name: str
    source: EnvSpec | Factory
    config: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[tuple[Factory, Mapping[str, Any]], ...] = ()
    registry: Mapping[str, bytes] = field(default_factory=dict)
    """Pickled specs, so that a factory can `gymnasium.make` what its author registered."""
    is_vector: bool = False
    mask: MaskSetting = None
    raw_returns: bool = True
    check_env: bool = True
    """These three are as in the settings."""
    module_values: Mapping[Place, bytes] = field(default_factory=dict)
    """The globals and class attributes that the env's code reads, as the script left them."""

    def with_module_values(self) -> "EnvRecipe":
        """Return a recipe that carries them. A module that isn't imported here is as it was."""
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

    def creator(self) -> Any:
        """Return the class or function that makes the env."""
        return _load(self._entry_point())

    def _entry_point(self) -> Any:
        source = self.source
        if not isinstance(source, EnvSpec):
            return source
        return (self.is_vector and source.vector_entry_point) or source.entry_point

    def build(self, count: int = 1) -> tuple[Any, Any]:
        """Build an env, or a vector of `count`. Wrong arguments raise `UsageError`.

        Also return the env within the run's wrappers.
        """
        env = None
        try:
            env = bare = self._build_despite_argv(count)
            self._check(env, count)
            for wrapper, arguments in self.wrappers:
                env = wrap(env, wrapper, arguments)
            if has_many_agents(env):
                return join_agents(env), bare
            if self.raw_returns:
                insert_meter(env)
            return add_mask(adapt_wrappers(env), self.mask, is_vector=self.is_vector), bare
        except BaseException as error:
            with suppress(Exception):
                if inspect.iscoroutine(closing := env.close()):  # type: ignore[union-attr]
                    closing.close()
            if isinstance(error, gymnasium.error.DependencyNotInstalled):
                raise UsageError(f"{self.name} can't be built: {error}") from error
            raise

    def spaces_of(self, env: Any) -> Spaces:
        """Return those of the env within the run's wrappers."""
        if has_many_agents(env):
            return AgentStates(env).spaces
        if self.is_vector:
            return Spaces(env.single_observation_space, env.single_action_space)
        limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        return Spaces(env.observation_space, env.action_space, time_limit=limit)

    def _build_despite_argv(self, count: int) -> Any:
        """A constructor that parses the command line, and refuses the script's, is given none."""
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
        source, owner, creator = self.source, f"env_config of {self.name}", self.creator()
        config = {key: _private(fill_secrets(value)) for key, value in self.config.items()}
        size = {"num_envs": count} if self.is_vector else {}
        if self.is_vector and not _takes_size(creator):
            raise UsageError(
                f"{self.name} has no vector entry point: nothing that makes it takes num_envs. "
                "Use vectorize=sync."
            )
        if not isinstance(source, EnvSpec):
            return _call(source, owner, _arguments(source, config | size))
        limit = config.pop("max_episode_steps", source.max_episode_steps)
        config = copy.deepcopy(source.kwargs) | config | size
        if self.is_vector:  # As in `make_vec`, the vector env keeps the time limit itself.
            config |= {} if limit is None else {"max_episode_steps": limit}
            return _call(creator, owner, _arguments(creator, config))
        # The checker would raise at an odd `info`. Values are checked as they are copied.
        unchecked = config.pop("disable_env_checker", True)
        spec = replace(source, kwargs=_arguments(creator, config))
        try:
            return gymnasium.make(spec, limit, unchecked)
        except TypeError:
            _check_arguments(creator, owner, spec.kwargs)
            raise

    def _check(self, env: Any, count: int) -> None:
        if not self.is_vector and isinstance(env, VectorEnv):
            raise UsageError(f"{self.name} is a vector env. Set vectorize=vector_entry_point.")
        single, kind = ("single_", "vector.VectorEnv") if self.is_vector else ("", "Env")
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
    """Return `env` in `wrapper`. One that only changes a lone agent's actions suits many too."""
    owner, arguments = f"the wrapper {_name(wrapper)}", fill_secrets(dict(arguments))
    if not (has_many_agents(env) and gymnasium.Wrapper in getattr(wrapper, "__mro__", ())):
        return _call(wrapper, owner, arguments, env)
    if not only_changes_actions(wrapper):
        raise UsageError(
            f"{owner} is for one agent, and this env has many. Use one that takes a PettingZoo env."
        )
    return EachAgent(env, partial(_call, wrapper, owner, arguments))


def only_changes_actions(wrapper: Any) -> bool:
    """One with a `reset` of its own may have a memory, too."""
    plain = gymnasium.ActionWrapper
    return all(getattr(wrapper, name, None) is getattr(plain, name) for name in ("step", "reset"))


def pickle_registry() -> dict[str, bytes]:
    """Pickle each spec on its own, so that loading one imports nothing until it is used."""
    pickled = {}
    for name, spec in gymnasium.registry.items():
        with suppress(Exception):  # One that can't travel matters only if it is asked for.
            pickled[name] = cloudpickle.dumps(portable(spec, _Deferred.of))
    return pickled


def portable(
    spec: EnvSpec, pack: Callable[[Factory], Factory] = lambda creator: creator
) -> EnvSpec:
    """A worker has no `__main__` of ours to import from, so send it the class itself."""
    entries: dict[str, Any] = {
        key: pack(_load(entry))
        for key in ("entry_point", "vector_entry_point")
        if callable(entry := getattr(spec, key)) or str(entry).startswith("__main__:")
    }
    return replace(spec, **entries) if entries else spec


@dataclass(frozen=True)
class _Deferred:
    creator: bytes

    @classmethod
    def of(cls, creator: Factory) -> Factory:
        return cls(cloudpickle.dumps(creator))

    def __call__(self, **arguments: Any) -> Any:
        return pickle.loads(self.creator)(**arguments)


def _load(entry: Any) -> Any:
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _parameters(creator: Factory) -> list[inspect.Parameter]:
    with suppress(ValueError, TypeError):
        return list(inspect.signature(creator).parameters.values())
    return []


def _arguments(creator: Factory, config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` as keywords, or whole if the one parameter is named as RLlib users do."""
    match [parameter.name for parameter in _parameters(creator)]:
        case [name] if (
            name in _WHOLE and _parameters(creator)[0].kind != inspect.Parameter.VAR_KEYWORD
        ):
            given = config.pop(name) if isinstance(config.get(name), Mapping) else {}
            return {name: {**given, **config}}
    return config


def _takes_size(creator: Factory) -> bool:
    is_single = gymnasium.Env in getattr(creator, "__mro__", ())
    return any(
        p.name == "num_envs" or (not is_single and (p.name in _WHOLE or p.kind is p.VAR_KEYWORD))
        for p in _parameters(creator)
    )


def _private(value: Any) -> Any:
    """Copy a setting's containers, so that an env which edits them affects no other."""
    return copy.deepcopy(value) if type(value) in (dict, list) else value


def _call(factory: Factory, owner: str, arguments: Mapping[str, Any], *first: Env) -> Env:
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
