"""Turn the head's brief into a plan. Its names are followed to classes, never to functions."""

import pickle
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import anyio

from asyncrl.cluster.protocol import Welcome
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

AnySettings = TypeVar("AnySettings", bound=Settings)

_KEYS = {
    "env": "env",
    "policy": "algo",
    "algorithm": "algo",
    "encoder": "model.encoder",
    "replay": "replay.factory",
}
"""The setting by which a guest may name each part."""


class Planner:
    """`fetch` gets a part's pickle from the head. It is None unless this guest allows code.

    `variables` are those that the head's settings may have expanded here.
    """

    def __init__(
        self,
        welcome: Welcome,
        own: Layer,
        fetch: Callable[[str], Awaitable[bytes]] | None,
        variables: Collection[str],
    ) -> None:
        self._brief, self._allocation = welcome.brief, welcome.allocation
        self._own, self._given = own, dict(flatten(own.nested()))
        self._fetch = fetch
        self._variables = variables

    async def for_envs(self) -> RunSpec:
        """Return the spec of a guest that steps envs for a training run."""
        spec = await self._resolve_with_envs(Settings)
        if self._brief["first_env"] not in (None, spec.recipe.name):
            raise UsageError(
                f"the first guest's env sets the run's spaces, and {spec.recipe.name} is not the "
                f"head's {self._brief['first_env']}. Join after one that has that, or give the "
                "head envs."
            )
        if self._fetch and names.is_unnamed(spec.settings.algo):
            # Only a subclass's own network needs the class, so it is not unpickled until then.
            pickled = await self._fetch("algorithm")
            return replace(spec, find_algorithm=partial(pickle.loads, pickled))
        return spec

    async def for_pool(self) -> RunSpec[PoolSettings]:
        """Return the spec of a guest that runs samplers for a pool."""
        return replace(await self._resolve_with_envs(PoolSettings), find_algorithm=None)

    async def for_roles(self) -> tuple[RunSpec, Component | None]:
        """Return the spec of a guest that takes over roles, and the run's `replay.factory`."""
        layers, settings = await self._layers(Settings)
        await anyio.to_thread.run_sync(import_module, "torch")  # Heartbeats go on meanwhile.

        def find_algorithm() -> Any:
            return registry.find_algorithm(settings.algo, stored="algo" not in self._given).value

        def find_buffer() -> Any:
            stored = "replay.factory" not in self._given
            return registry.find_replay(settings.replay.factory, stored=stored).value

        algorithm = Component(await self._find("algorithm", find_algorithm), str(settings.algo))
        buffer = None
        if settings.replay.factory:
            buffer = Component(await self._find("replay", find_buffer), "")
        adjust = partial(self._for_this_host, envs=self._brief["own_envs"])
        return resolve(layers, Settings, env=None, algorithm=algorithm, adjust=adjust), buffer

    async def _resolve_with_envs(self, schema: type[AnySettings]) -> RunSpec[AnySettings]:
        layers, settings = await self._layers(schema)
        spec = resolve(
            layers,
            schema,
            env=await self._recipe(settings),
            policy=await self._policy(),
            adjust=lambda settings: self._for_this_host(settings, envs=self._allocation.envs),
        )
        return replace(spec, seed=self._brief["seed"])

    async def _layers(self, schema: type[AnySettings]) -> tuple[SettingLayers, AnySettings]:
        """Return the layers to resolve, and the settings in which to look up names first."""
        # The head doesn't get to say where on this host files are written.
        stored = Layer("the head's settings", self._brief["settings"] | {"record": None})
        values = merge([stored, self._own])
        self._check_variables(values)
        settings = check(schema, values, [stored, self._own])

        def find_encoder() -> Any:
            is_stored = "model.encoder" not in self._given
            return registry.with_encoder(settings, stored=is_stored)[0].model.encoder

        found = Layer("the encoder", {"model.encoder": await self._find("encoder", find_encoder)})
        return SettingLayers(given=[self._own, found], stored=stored), settings

    def _for_this_host(self, settings: AnySettings, *, envs: int) -> AnySettings:
        counts = {"envs": envs, "workers": self._allocation.workers}
        return settings.model_copy(update={**counts, "launcher": None})

    def _check_variables(self, settings: dict[str, Any]) -> None:
        """The head chooses where a value is sent, so it may not also choose which."""
        expanded = (
            "model",
            "learn",
            *(("env_config", "wrappers") if self._allocation.envs else ()),
        )
        values = flatten({key: settings.get(key) for key in expanded})
        asked = [
            name for key, value in values if key not in self._given for name in variables_in(value)
        ]
        if missing := [name for name in dict.fromkeys(asked) if name not in self._variables]:
            flags = " ".join(f"--allow-env {name}" for name in missing)
            raise UsageError(
                f"the head's settings would expand this host's {', '.join(missing)}. If you trust "
                f"it with that, add {flags}, or allow_env=."
            )

    async def _recipe(self, settings: Settings) -> EnvRecipe:
        # The guest's own come first: a mistake in them is no reason to fetch the head's env.
        own = registry.find_wrappers(settings, stored=False) if "wrappers" in self._given else None

        def find() -> EnvRecipe:
            env = registry.find_env(settings.env, stored="env" not in self._given, to_factory=False)
            wrappers = registry.find_wrappers(settings, stored=True) if own is None else own
            return registry.make_recipe(env, settings, wrappers)

        recipe: EnvRecipe = await self._find("env", find)
        if own is not None:  # A recipe that was fetched has the head's.
            recipe = replace(recipe, wrappers=tuple((part.value, args) for part, args in own))
        config = merge([Layer("the head", {"env_config": recipe.config}), self._own])
        return replace(recipe, config=config.get("env_config", {}))

    async def _policy(self) -> Component:
        def find() -> Any:
            if algo := self._given.get("algo"):
                return registry.policy_of(registry.find_algorithm(algo, stored=False)).value
            return (name := self._brief["policy"]) and registry.find_policy(name).value

        return Component(await self._find("policy", find), "policy")

    async def _find(self, part: str, by_name: Callable[[], Any]) -> Any:
        try:
            return by_name()
        except UsageError as error:
            if (key := _KEYS[part]) in self._given:
                raise
            if self._fetch is None:
                flag = "--env ..." if key == "env" else f"--set {key}=..."
                raise UsageError(
                    f"this host lacks the {part}: {error} If it is elsewhere here, give {flag}; "
                    "or if you trust the head with this host, --allow-code has it sent."
                ) from error
        pickled = await self._fetch(part)
        try:
            return pickle.loads(pickled)
        except Exception as error:
            raise UsageError(
                f"the {part} that the head sent can't be loaded: {error!r}. Install the same "
                "Python and packages here."
            ) from error
