"""`train` and `open_run`."""

import inspect
import logging
import math
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio

from asyncrl.actors import Node, open_fork_server
from asyncrl.cluster.endpoint import Endpoint, open_endpoint
from asyncrl.cluster.ray import connect_to_ray
from asyncrl.concurrency import open_tasks
from asyncrl.config import registry
from asyncrl.config.layers import Layer, check, differences, merge, overriding
from asyncrl.config.names import has_unnamed
from asyncrl.config.resolve import TrainingPlan, choose, plan_training
from asyncrl.config.schema import Settings
from asyncrl.config.sources import read_config
from asyncrl.errors import SharedCopies
from asyncrl.roles.access import EnvAccess
from asyncrl.runtime.placement import modules_to_preload
from asyncrl.secret_values import variables_in
from asyncrl.stats.metrics import Row
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.folder import open_folder
from asyncrl.training.driver import Driver, Result
from asyncrl.training.progress import describe_end, describe_row
from asyncrl.training.resume import Origin, warm_start_layers
from asyncrl.training.signals import saving_on_signals
from asyncrl.wire import decode
from asyncrl.wire.addresses import Address

__all__ = ["Result", "Run", "open_run", "start_run", "train"]

log = logging.getLogger("asyncrl")

T = TypeVar("T")


class Run(EnvAccess):
    """A run under way. Iterating over it gives each row of metrics, up to the last."""

    def __init__(self, driver: Driver, settings: Settings, endpoint: Endpoint | None) -> None:
        env_rpc, evaluation = (
            driver.system.env_rpc,
            range(settings.envs, settings.envs + settings.constant_eval_envs),
        )
        super().__init__(partial(env_rpc.spans, evaluation), env_rpc.ask)
        self._driver = driver
        self.dir = driver.folder.path
        self.address = str(endpoint.address) if endpoint else None
        """With `token`, what `join` needs, if the run listens."""
        self.token = endpoint.credentials.token if endpoint else None

    @property
    def result(self) -> Result:
        """How the run ended. Available once `wait` has returned or the block has been left."""
        if self._driver.result is None:
            raise RuntimeError("the run has no result: it is still going, or it failed")
        return self._driver.result

    def metrics(self) -> Row:
        """Return the metrics as they stand."""
        return self._driver.metrics.row()

    def seconds_left(self) -> float | None:
        """Estimate the time to the nearest limit on steps, iterations or seconds."""
        return self._driver.rule.seconds_left(self.metrics())

    def tree(self) -> Node:
        """Return a picture of the supervision tree. Print it."""
        return self._driver.system.tree()

    async def save(self) -> Path:
        """Write a checkpoint, and return its path."""
        coordinator = self._driver.coordinator
        await coordinator.changed.until(lambda: coordinator.has_begun or coordinator.reason)
        return (
            (await self.wait()).checkpoint
            if coordinator.reason
            else await self._driver.saver.save()
        )

    def hold_guests(self) -> None:
        """Have the guests wait for a resume when the run stops, instead of going home."""
        if self._driver.hosting:
            self._driver.hosting.is_pausing = True

    async def wait(self) -> Result:
        """Wait until the run has met its stop rule, and saved."""
        await self._driver.coordinator.changed.until(lambda: self._driver.result)
        return self.result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Row:
        driver = self._driver
        await driver.coordinator.changed.until(lambda: driver.logger.unread or driver.result)
        if not driver.logger.unread:
            raise StopAsyncIteration
        return dict(decode(driver.logger.unread.popleft()))


async def train(*, config: str | Path | None = None, **settings: Any) -> Result:
    """Train until the stop rule is met. The keyword arguments are the settings.

    In a notebook, it prints its progress.
    """
    return await keeping_copies_apart(_train, _layers(config, settings))


async def keeping_copies_apart(
    train: Callable[[Sequence[Layer]], Awaitable[T]], given: Sequence[Layer]
) -> T:
    """Call `train`; and again with a process for each env, if the copies prove to need that.

    A user who chose how the envs are stepped gets the error instead.
    """
    try:
        return await train(given)
    except SharedCopies as error:
        values = merge(given)
        if "vectorize" in values or values.get("workers") == 0:
            raise
        log.warning("%s. Starting again with vectorize=async", str(error).partition(". ")[0])
    return await train([*given, Layer("the check of the env", {"vectorize": "async"})])


async def _train(given: Sequence[Layer]) -> Result:
    shows, run = "ipykernel" in sys.modules, None
    try:
        async with start_run(given) as run:
            async for row in run:
                if shows:  # Each line takes the place of the last.
                    print(f"\r{describe_row(row, run.seconds_left()):100}", end="", flush=True)
            return run.result
    finally:
        if shows and run:
            with suppress(RuntimeError):  # It failed, and the error says how.
                print(f"\n{describe_end(run.result)}")


def open_run(
    *, config: str | Path | None = None, **settings: Any
) -> AbstractAsyncContextManager[Run]:
    """Train while the block runs. However the block is left, the run stops and saves.

    `config` is a file of settings, which the other arguments override.
    """
    return start_run(_layers(config, settings))


def _layers(config: str | Path | None, settings: dict[str, Any]) -> list[Layer]:
    files = [] if config is None else [read_config(config)]
    return [*files, Layer("the arguments", settings)]


@asynccontextmanager
async def start_run(given: Sequence[Layer]) -> AsyncIterator[Run]:
    """`open_run`, for settings in layers."""
    began, values = anyio.current_time(), merge(given)
    if all(values.get(key) is None for key in ("env", "dir", "restore")):
        registry.find_env(None, stored=False)
    asked = {key: values[key] for key in ("dir", "restore", "trust") if key in values}
    early = check(Settings, asked, given)
    named = values.get("env", "restored")
    label = getattr(named, "__name__", str(named)).rpartition(":")[2]
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(open_folder(early.dir, label))
        origin = Origin(folder, early.restore, gives_env=values.get("env") is not None)
        origin.check_trust(overriding(given), trust=early.trust)
        stack.enter_context(origin.undoing_if_refused())
        name, is_stored = choose("env", origin.stored, given)
        env = registry.find_env(name, stored=is_stored)
        lock = await folder.outlast_old_workers()
        forks = await stack.enter_async_context(open_fork_server(modules_to_preload(env), [lock]))
        if choose("workers", origin.stored, given)[0] != 0:
            forks.warm_up()
        algorithm = await registry.load_algorithm(*choose("algo", origin.stored, given))
        origin.upgrade(env, algorithm)
        plan = plan_training(
            env, algorithm, origin.stored, given, warm_start_layers(origin.stored, given)
        )
        origin.prepare(plan)
        deadline = began + (plan.settings.time_limit or math.inf)
        endpoint = None
        if listen := await _listening_address(plan.settings):
            endpoint = stack.enter_context(
                open_endpoint(listen, plan.settings.cluster, folder.path)
            )
        driver = Driver(
            plan, folder, origin.resumed, forks, deadline, endpoint, has_worked=origin.has_worked
        )
        origin.is_in_use = lambda: driver.coordinator.has_begun
        if (metrics := _declared_metrics(algorithm.value)) is not None:
            driver.coordinator.check_names(metrics)
        _announce(plan, driver, origin.resumed)
        if endpoint:
            flags = [f"--allow-env {name}" for name in dict.fromkeys(variables_in(plan.stored))]
            log.info("to join: %s", " ".join([endpoint.invitation, *flags]))
        run = Run(driver, plan.settings, endpoint)
        async with open_tasks() as tasks:
            tasks.start_soon(_drive, driver, run)
            try:
                yield run
            except BaseException:
                driver.hurry.set()
                raise
            finally:
                driver.coordinator.stop("interrupted")


async def _drive(driver: Driver, run: Run) -> None:
    def on_signal(number: int) -> None:
        if number == signal.SIGTERM:  # As from a scheduler, which will start the script again.
            run.hold_guests()
        driver.hurry.set()
        driver.coordinator.stop("interrupted")

    with saving_on_signals(on_signal):
        await driver.run()


async def _listening_address(settings: Settings) -> str | None:
    node = await connect_to_ray(settings.cluster.ray) if settings.launcher else None
    return settings.listen or (node and str(Address(node, 0)))


def _declared_metrics(algorithm: Any) -> Sequence[str] | None:
    """A subclass with methods of its own may report more, so it is checked once it has reported."""
    for ancestor in getattr(algorithm, "__mro__", ()):
        if (metrics := vars(ancestor).get("metrics")) is not None:
            return list(metrics)
        if any(map(inspect.isfunction, vars(ancestor).values())):
            break
    return None


def _announce(plan: TrainingPlan, driver: Driver, resumed: tuple[Path, Checkpoint] | None) -> None:
    log.info("%s on %s %s", plan.algorithm.name, plan.recipe.name, driver.rule)
    log.info(
        "envs %d, workers %d, seed %d, folder %s",
        *(plan.stored["envs"], plan.workers or plan.launched[0], plan.seed, driver.folder.path),
    )
    if resumed:
        log.info(
            "resuming from %s, at %s steps", resumed[0], f"{driver.metrics.counts['env_steps']:,}"
        )
        for name, before, after in differences(resumed[1].settings, plan.stored):
            log.warning("%s was %s, and is now %s", name, _show(before), _show(after))
    for key in (
        "env",
        "env_config",
        "wrappers",
        "model",
        "algo",
        "eval",
        "replay",
        "sinks",
        "record",
    ):
        if has_unnamed(plan.stored[key]):
            plays = key in ("env", "env_config", "wrappers", "model") or (
                key == "algo" and has_unnamed(plan.policy.name)
            )
            needed = "resume or evaluate" if plays else "resume"
            log.warning("%s can't be stored by name: give it again to %s this run", key, needed)


def _show(value: Any) -> str:
    return "unset" if value is None else str(value)
