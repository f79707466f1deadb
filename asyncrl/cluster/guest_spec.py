"""Turn the head's brief into a plan. Its names are followed to classes, never to functions."""

import pickle
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import anyio

from asyncrl.cluster.protocol import Welcome
from asyncrl.config import limits, names, registry
from asyncrl.config.layers import Layer, check, flatten, merge
from asyncrl.config.monitoring import resolve_watch
from asyncrl.config.registry import Component
from asyncrl.config.resolve import Plan, TrainingPlan, learn_schema
from asyncrl.config.schema import Settings
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.errors import UsageError
from asyncrl.rollouts.spec import PoolSettings, SamplingPlan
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


def _no_env() -> None:
    """A guest that holds a role needs no simulator."""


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

    async def for_envs(self) -> Plan:
        settings = await self._settings(Settings)
        recipe, policy = await self._recipe(settings), await self._policy()
        if self._brief["first_env"] not in (None, recipe.name):
            raise UsageError(
                f"the first guest's env sets the run's spaces, and {recipe.name} is not the head's "
                f"{self._brief['first_env']}. Join after one that has that, or give the head envs."
            )
        return Plan(
            settings,
            self._brief["seed"],
            self._allocation.workers,
            recipe,
            policy,
            watch=resolve_watch(settings),
            find_algorithm=await self._algorithm_finder(settings),
        )

    async def for_pool(self) -> SamplingPlan:
        settings = await self._settings(PoolSettings)
        recipe, policy = await self._recipe(settings), await self._policy()
        env, workers = Component(recipe.source, recipe.name), len(self._allocation.numbers)
        return SamplingPlan(settings, self._brief["seed"], workers, recipe, policy, env, None)

    async def for_roles(self) -> TrainingPlan:
        settings = await self._settings(Settings)
        settings = settings.model_copy(update={"envs": self._brief["own_envs"]})
        await anyio.to_thread.run_sync(import_module, "torch")  # Heartbeats go on meanwhile.

        def find_replay() -> Any:
            stored = "replay.factory" not in self._given
            return registry.find_replay(settings.replay.factory, stored=stored).value

        def find_algorithm() -> Any:
            return registry.find_algorithm(settings.algo, stored="algo" not in self._given).value

        algorithm = Component(await self._find("algorithm", find_algorithm), str(settings.algo))
        replay = settings.replay.factory and Component(await self._find("replay", find_replay), "")
        learn: Any = check(learn_schema(algorithm, settings.learn), settings.learn, [], ("learn",))
        recipe, policy = EnvRecipe("", _no_env), registry.policy_of(algorithm)
        assert settings.seed is not None
        plan = TrainingPlan(
            settings, settings.seed, 0, recipe, policy, algorithm, learn, recipe, replay, [], 0, {}
        )
        return replace(plan, find_algorithm=registry.LoadedLater(algorithm.value))

    async def _algorithm_finder(self, settings: Settings) -> Callable[[], Any]:
        """Only a subclass's own network needs the class, so it is not looked for until then."""
        if self._fetch and names.is_unnamed(settings.algo):
            return partial(pickle.loads, await self._fetch("algorithm"))
        return registry.algorithm_finder(settings.algo, stored="algo" not in self._given)

    async def _settings(self, schema: type[AnySettings]) -> AnySettings:
        # The head doesn't get to say where on this host files are written.
        layers = [
            Layer("the head's settings", self._brief["settings"] | {"record": None}),
            self._own,
        ]
        self._check_variables(merge(layers))
        settings = check(schema, merge(layers), layers)
        settings = settings.model_copy(
            update={"envs": self._allocation.envs, "workers": self._allocation.workers}
        )
        limits.check_envs(settings, self._allocation.workers)

        def find_encoder() -> Any:
            stored = "model.encoder" not in self._given
            return registry.with_encoder(settings, stored=stored)[0].model.encoder

        model = settings.model.model_copy(
            update={"encoder": await self._find("encoder", find_encoder)}
        )
        return settings.model_copy(update={"model": model})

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
