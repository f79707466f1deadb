"""Resolve the head's description of its job, and a guest's own settings, into a spec for this host.

A guest does not trust the head with its host, unless it allows code. So the names in the head's
settings are followed to classes, never to functions; they expand only the variables that the guest
allows; and they don't say where files are written. What the guest itself names has no such limits.
"""

import pickle
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import anyio

from asyncrl.algorithms.opponents import Opponent
from asyncrl.cluster.code import unpickle_component
from asyncrl.cluster.protocol import (
    Allocation,
    ComponentName,
    JobDescription,
    RunDescription,
    Welcome,
)
from asyncrl.config import names, registry
from asyncrl.config.layers import Layer, SettingLayers, check, flatten, merge
from asyncrl.config.registry import Component
from asyncrl.config.resolve import resolve
from asyncrl.config.schema import Settings
from asyncrl.config.specs import RunSpec
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.errors import UsageError
from asyncrl.rollouts.spec import PoolSettings
from asyncrl.secret_values import variables_in
from asyncrl.storage.opponents import load_opponents

AnySettings = TypeVar("AnySettings", bound=Settings)

FetchCode = Callable[[ComponentName], Awaitable[bytes]]
"""A function that gets a component's pickle from the head."""

_SETTING_FOR: dict[ComponentName, str] = {
    "env": "env",
    "policy": "algo",
    "algorithm": "algo",
    "encoder": "model.encoder",
    "replay": "replay.factory",
    "opponents": "self_play.opponents",
}
"""The setting by which a guest may name each component itself."""


@dataclass(frozen=True)
class GuestSpec:
    """What a guest is to run for one allocation."""

    run: RunSpec[Any]
    """The job's spec, with this host's counts of envs and workers, and its own settings."""
    welcome: Welcome
    roles: Collection[str]
    """The roles that it takes over. With none, it has envs."""
    allows_code: bool
    buffer: Component | None = None
    """With roles, the run's `replay.factory`, if it has one."""


async def resolve_guest_spec(
    welcome: Welcome,
    overrides: Layer,
    *,
    roles: Collection[str],
    fetch_code: FetchCode | None,
    allowed_variables: Collection[str],
) -> GuestSpec:
    """Return the spec of a guest. `overrides` are the job's settings that differ on this host.

    `fetch_code` is None unless the guest allows code. Raise `UsageError` if it lacks a component.
    """
    job = welcome.job
    resolver = _Resolver(job, welcome.allocation, overrides, fetch_code, allowed_variables)
    buffer = None
    run: RunSpec[Any]
    if not isinstance(job, RunDescription):
        run = await resolver.for_pool()
    elif roles:
        run, buffer = await resolver.for_roles(job.head_envs)
    else:
        run = await resolver.for_envs(job.required_env)
    if isinstance(job, RunDescription):
        run = replace(run, opponents=await resolver.find_opponents(run.settings, job))
    return GuestSpec(run, welcome, roles, allows_code=fetch_code is not None, buffer=buffer)


class _Resolver:
    """Finds each component: by the guest's own name for it, by the head's, or else as code.

    The registry's `stored=True` is what keeps a name from the head from leading to a function.
    """

    def __init__(
        self,
        job: JobDescription,
        allocation: Allocation,
        overrides: Layer,
        fetch_code: FetchCode | None,
        allowed_variables: Collection[str],
    ) -> None:
        self._job = job
        self._allocation = allocation
        self._overrides = overrides
        self._overridden = dict(flatten(overrides.nested()))
        self._fetch_code = fetch_code
        self._allowed_variables = allowed_variables

    async def for_envs(self, required_env: str | None) -> RunSpec:
        """Return the spec of a guest that steps envs for a training run."""
        spec = await self._resolve_with_envs(Settings)
        if required_env not in (None, spec.recipe.name):
            raise UsageError(
                f"the first guest's env sets the run's spaces, and {spec.recipe.name} is not the "
                f"head's {required_env}. Join after one that has that, or give the head envs."
            )
        if self._fetch_code and names.is_unnamed(spec.settings.algo):
            # Only a subclass's own network needs the class, so it is not unpickled until then.
            pickled = await self._fetch_code("algorithm")
            return replace(spec, find_algorithm=partial(pickle.loads, pickled))
        return spec

    async def for_pool(self) -> RunSpec[PoolSettings]:
        """Return the spec of a guest that runs samplers for a pool."""
        return replace(await self._resolve_with_envs(PoolSettings), find_algorithm=None)

    async def for_roles(self, head_envs: int) -> tuple[RunSpec, Component | None]:
        """Return the spec of a guest that takes over roles, and the run's `replay.factory`."""
        layers, settings = await self._layer_settings(Settings)
        await anyio.to_thread.run_sync(import_module, "torch")  # Heartbeats go on meanwhile.

        def find_algorithm() -> object:
            return registry.find_algorithm(settings.algo, stored=self._is_heads("algo")).value

        def find_buffer() -> object:
            stored = self._is_heads("replay.factory")
            return registry.find_replay(settings.replay.factory, stored=stored).value

        algorithm = Component(await self._find("algorithm", find_algorithm), str(settings.algo))
        buffer = None
        if settings.replay.factory:
            buffer = Component(await self._find("replay", find_buffer), "")
        adjust = partial(self._for_this_host, envs=head_envs)
        return resolve(layers, Settings, env=None, algorithm=algorithm, adjust=adjust), buffer

    async def find_opponents(self, settings: Settings, job: RunDescription) -> tuple[Opponent, ...]:
        """Return the run's fixed opponents in self-play."""
        records = job.opponent_records
        self._refuse_variables(variables_in([record["settings"] for record in records.values()]))
        key = _SETTING_FOR["opponents"]
        given = settings.self_play.opponents
        find = partial(load_opponents, given, records, stored=True, key=key)
        opponents: tuple[Opponent, ...] = await self._find("opponents", find)
        return opponents

    async def _resolve_with_envs(self, schema: type[AnySettings]) -> RunSpec[AnySettings]:
        layers, settings = await self._layer_settings(schema)
        spec = resolve(
            layers,
            schema,
            env=await self._find_recipe(settings),
            policy=await self._find_policy(),
            adjust=lambda settings: self._for_this_host(settings, envs=self._allocation.envs),
        )
        return replace(spec, seed=self._job.seed)

    async def _layer_settings(self, schema: type[AnySettings]) -> tuple[SettingLayers, AnySettings]:
        """Return the layers to resolve, and the settings in which to look up names first."""
        # The head doesn't get to say where on this host files are written.
        heads = Layer("the head's settings", self._job.settings | {"record": None})
        values = merge([heads, self._overrides])
        self._check_variables(values)
        settings = check(schema, values, [heads, self._overrides])

        def find_encoder() -> object:
            resolved, _ = registry.with_encoder(settings, stored=self._is_heads("model.encoder"))
            return resolved.model.encoder

        encoder = Layer("the encoder", {"model.encoder": await self._find("encoder", find_encoder)})
        return SettingLayers(given=[self._overrides, encoder], stored=heads), settings

    def _for_this_host(self, settings: AnySettings, *, envs: int) -> AnySettings:
        changes = {"envs": envs, "workers": self._allocation.workers, "launcher": None}
        return settings.model_copy(update=changes)

    def _is_heads(self, setting: str) -> bool:
        """Say whether a setting's value comes from the head, and not from this guest."""
        return setting not in self._overridden

    def _check_variables(self, settings: dict[str, Any]) -> None:
        """Raise `UsageError` if the head's settings name a variable that the guest hasn't allowed.

        The head chooses where a value is sent, so it may not also choose which.
        """
        sections = ["model", "learn"]
        if self._allocation.envs:
            sections += ["env_config", "wrappers"]
        named = []
        for key, value in flatten({section: settings.get(section) for section in sections}):
            if self._is_heads(key):
                named += variables_in(value)
        self._refuse_variables(named)

    def _refuse_variables(self, named: list[str]) -> None:
        forbidden = [name for name in dict.fromkeys(named) if name not in self._allowed_variables]
        if forbidden:
            flags = " ".join(f"--allow-env {name}" for name in forbidden)
            raise UsageError(
                f"the head's settings would expand this host's {', '.join(forbidden)}. If you "
                f"trust it with that, add {flags}, or allow_env=."
            )

    async def _find_recipe(self, settings: Settings) -> EnvRecipe:
        # The guest's own wrappers come first: a mistake in them is no reason to fetch the env.
        own_wrappers = None
        if not self._is_heads("wrappers"):
            own_wrappers = registry.find_wrappers(settings, stored=False)

        def find() -> EnvRecipe:
            env = registry.find_env(settings.env, stored=self._is_heads("env"), to_factory=False)
            wrappers = own_wrappers
            if wrappers is None:
                wrappers = registry.find_wrappers(settings, stored=True)
            return registry.make_recipe(env, settings, wrappers)

        recipe: EnvRecipe = await self._find("env", find)
        # A recipe that was fetched has the head's wrappers and config.
        if own_wrappers is not None:
            wrappers = tuple((wrapper.value, arguments) for wrapper, arguments in own_wrappers)
            recipe = replace(recipe, wrappers=wrappers)
        merged = merge([Layer("the head", {"env_config": recipe.config}), self._overrides])
        return replace(recipe, config=merged.get("env_config", {}))

    async def _find_policy(self) -> Component:
        def find() -> object:
            own_algo = self._overridden.get("algo")
            if own_algo:
                return registry.policy_of(registry.find_algorithm(own_algo, stored=False)).value
            if self._job.policy:
                return registry.find_policy(self._job.policy).value
            return None

        return Component(await self._find("policy", find), "policy")

    async def _find(self, component: ComponentName, find_by_name: Callable[[], object]) -> Any:
        """Return a component by its name. If the head's name leads nowhere, ask for its code."""
        try:
            return find_by_name()
        except UsageError as error:
            setting = _SETTING_FOR[component]
            if not self._is_heads(setting):
                raise
            if self._fetch_code is None:
                flag = "--env ..." if setting == "env" else f"--set {setting}=..."
                raise UsageError(
                    f"this host lacks the {component}: {error} If it is elsewhere here, give "
                    f"{flag}; or if you trust the head with this host, --allow-code has it sent."
                ) from error
        return unpickle_component(await self._fetch_code(component), component)
