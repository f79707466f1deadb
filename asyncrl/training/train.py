"""`train` and `open_run`: the entry points of training, and the `Run` that they give."""

import inspect
import logging
import math
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio
from anyio.to_thread import run_sync

from asyncrl.actors import ForkServer, Node, open_fork_server
from asyncrl.cluster.endpoint import Endpoint, open_endpoint
from asyncrl.cluster.ray_actors import connect_to_ray
from asyncrl.concurrency import open_tasks
from asyncrl.config import registry
from asyncrl.config.layers import Layer, SettingLayers, check, differences, merge
from asyncrl.config.names import has_unnamed
from asyncrl.config.resolve import find_env
from asyncrl.config.schema import Settings
from asyncrl.config.sources import read_config
from asyncrl.config.specs import TrainingSpec
from asyncrl.config.training import resolve_training
from asyncrl.data.logged import logged_spaces
from asyncrl.data.spaces import Spaces
from asyncrl.errors import SharedCopies, UsageError, raising_causes
from asyncrl.roles.env_rpc import EnvAccess
from asyncrl.runtime.placement import modules_to_preload
from asyncrl.secret_values import variables_in
from asyncrl.simulators.listener import listen_for_simulators
from asyncrl.simulators.spaces import find_spaces
from asyncrl.stats.metrics import Row
from asyncrl.storage.folder import Folder, open_folder
from asyncrl.storage.layout import TOKEN
from asyncrl.training.driver import Driver, Result
from asyncrl.training.progress import describe_end, describe_row
from asyncrl.training.resume import StartingPoint
from asyncrl.training.signals import saving_on_signals
from asyncrl.wire.addresses import Address

__all__ = ["Result", "Run", "open_run", "start_run", "train"]

log = logging.getLogger("asyncrl")

T = TypeVar("T")

# The settings that may hold an object with no name to store, by what needs them given again.
_NEEDED_TO_PLAY = ("env", "env_config", "reset_options", "wrappers", "model")
_NEEDED_TO_TRAIN = ("algo", "eval", "replay", "sinks", "record", "self_play")


class Run(EnvAccess):
    """A run under way. Iterating over it gives each row of metrics, up to the last."""

    def __init__(self, driver: Driver, settings: Settings, endpoint: Endpoint | None) -> None:
        env_rpc = driver.system.env_rpc
        super().__init__(partial(env_rpc.spans, settings.constant_eval_indices), env_rpc.ask)
        self._driver = driver
        self._coordinator = driver.coordinator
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
        return self._coordinator.rule.seconds_left(self.metrics())

    def tree(self) -> Node:
        """Return a picture of the supervision tree. Print it."""
        return self._driver.system.tree()

    async def save(self) -> Path:
        """Write a checkpoint, and return its path. If the run is stopping, that is its last."""
        coordinator = self._coordinator
        await coordinator.wait_until(lambda: coordinator.has_begun or coordinator.reason)
        if coordinator.reason:
            return (await self.wait()).checkpoint
        return await self._driver.saver.save()

    def hold_guests(self) -> None:
        """Have the guests wait for a resume when the run stops, instead of going home."""
        self._driver.hold_guests()

    async def wait(self) -> Result:
        """Wait until the run has met its stop rule, and saved."""
        await self._coordinator.wait_until(lambda: self._driver.result)
        return self.result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Row:
        logger = self._driver.logger
        await self._coordinator.wait_until(lambda: logger.has_unread_rows or self._driver.result)
        if not logger.has_unread_rows:
            raise StopAsyncIteration
        return logger.read_row()


async def train(*, config: str | Path | None = None, **settings: Any) -> Result:
    """Train until the stop rule is met. The keyword arguments are the settings.

    In a notebook, it prints its progress.
    """
    return await retry_with_process_per_env(_train, _as_layers(config, settings))


def open_run(
    *, config: str | Path | None = None, **settings: Any
) -> AbstractAsyncContextManager[Run]:
    """Train while the block runs. However the block is left, the run stops and saves.

    `config` is a file of settings, which the other arguments override.
    """
    return start_run(_as_layers(config, settings))


@asynccontextmanager
async def start_run(given: Sequence[Layer]) -> AsyncIterator[Run]:
    """Open a run from layers of settings, as `open_run` and the command do."""
    began = anyio.current_time()
    values = merge(given)
    has_source = any(values.get(key) is not None for key in ("env", "dir", "restore"))
    if not (has_source or _may_lack_env(SettingLayers(given=given))):
        raise UsageError(registry.NO_ENV)
    # These two say where the stored settings are, and so are checked ahead of the rest.
    of_folder = {key: values[key] for key in ("dir", "restore") if key in values}
    early = check(Settings, of_folder, given)
    driver: Driver | None = None

    def has_begun() -> bool:
        return driver is not None and driver.coordinator.has_begun

    async with AsyncExitStack() as stack:
        folder = stack.enter_context(open_folder(early.dir, _folder_label(values)))
        start = StartingPoint(folder, early.restore, given)
        start.check_trust()
        stack.enter_context(start.undoing_if_refused(has_begun))
        spec, forks = await _resolve_while_warming_up(start, folder, stack)
        start.prepare_folder(spec)

        endpoint = None
        listen = await _listening_address(spec.settings)
        if listen:
            cluster = spec.settings.cluster
            endpoint = stack.enter_context(open_endpoint(listen, cluster, folder.path))
        listener = None
        if spec.settings.simulators.listen:
            listening = listen_for_simulators(spec.settings.simulators, folder.path)
            listener = stack.enter_context(listening)
        deadline = began + (spec.settings.time_limit or math.inf)
        driver = Driver(
            spec,
            folder,
            start,
            forks=forks,
            deadline=deadline,
            endpoint=endpoint,
            listener=listener,
        )
        stack.callback(driver.system.close)
        spaces = await _spaces_without_envs(spec, driver.coordinator.spaces, forks)
        if spaces:
            driver.coordinator.add_spaces(spaces)
        learners_metrics = _declared_metrics(spec.algorithm.value)
        if learners_metrics is not None:
            driver.coordinator.check_names(learners_metrics)
        _announce(spec, driver, start, endpoint)
        if listener:
            needed = f", with the token in {listener.folder / TOKEN}" if listener.token else ""
            log.info("simulators are to call %s%s", listener.address, needed)

        if spec.settings.debug:
            stack.enter_context(raising_causes())
        async with open_tasks() as tasks:
            tasks.start_soon(_drive, driver)
            try:
                yield Run(driver, spec.settings, endpoint)
            except BaseException:
                driver.interrupt()
                raise
            driver.coordinator.stop("interrupted")


async def retry_with_process_per_env(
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
    is_in_notebook = "ipykernel" in sys.modules
    run = None
    try:
        async with start_run(given) as run:
            async for row in run:
                if is_in_notebook:  # Each line takes the place of the last.
                    print(f"\r{describe_row(row, run.seconds_left()):100}", end="", flush=True)
            return run.result
    finally:
        if is_in_notebook and run:
            with suppress(RuntimeError):  # It failed, and the error says how.
                print(f"\n{describe_end(run.result)}")


def _as_layers(config: str | Path | None, settings: dict[str, Any]) -> list[Layer]:
    files = [] if config is None else [read_config(config)]
    return [*files, Layer("the arguments", settings)]


def _folder_label(values: dict[str, Any]) -> str:
    """Return the word that a new folder under `runs/` is named for."""
    other = "simulators" if values.get("simulators") else "offline"
    env = values.get("env") or ("restored" if values.get("restore") else other)
    return str(getattr(env, "__name__", env)).rpartition(":")[2]


async def _resolve_while_warming_up(
    start: StartingPoint, folder: Folder, stack: AsyncExitStack
) -> tuple[TrainingSpec, ForkServer]:
    """Resolve the spec. The fork server starts first, to do its imports while torch is imported."""
    layers = start.layers()
    env = None if layers.value("env") is None and _may_lack_env(layers) else find_env(layers)
    workers_lock = await folder.outlast_old_workers()
    opening = open_fork_server(modules_to_preload(env and env.value), [workers_lock])
    forks = await stack.enter_async_context(opening)
    if env and layers.value("workers") != 0:
        forks.warm_up()
    algorithm = await registry.load_algorithm(layers.value("algo"), layers.is_stored("algo"))
    start.upgrade(env, algorithm)
    layers = replace(start.layers(), suggested=start.suggest_for_warm_start(algorithm))
    return start.with_opponents(resolve_training(layers, env, algorithm)), forks


def _may_lack_env(layers: SettingLayers) -> bool:
    """Say whether the settings name another source of experience than an env."""
    return (
        bool(layers.value("replay.demonstrations")) or layers.value("simulators.listen") is not None
    )


async def _spaces_without_envs(
    spec: TrainingSpec, saved: Spaces | None, forks: ForkServer
) -> Spaces | None:
    """Return the spaces of a run that has no envs to tell it those, if they can be known yet."""
    settings = spec.settings
    if settings.simulators.listen:
        return None if settings.envs else await find_spaces(spec, saved, forks)
    if settings.env is None:
        return await run_sync(logged_spaces, settings.replay.demonstrations)
    return None


async def _drive(driver: Driver) -> None:
    def on_signal(number: int) -> None:
        if number == signal.SIGTERM:  # As from a scheduler, which will start the script again.
            driver.hold_guests()
        driver.interrupt()

    with saving_on_signals(on_signal):
        await driver.run()


async def _listening_address(settings: Settings) -> str | None:
    """Return where guests are to call, if there may be any. That first connects to any launcher."""
    if not settings.launcher:
        return settings.listen
    node = await connect_to_ray(settings.cluster.ray)
    return settings.listen or str(Address(node, 0))


def _declared_metrics(algorithm: Any) -> Sequence[str] | None:
    """Return the metrics that an algorithm's class says it yields, if that can be relied on.

    A subclass with methods of its own may yield more, so it is checked once it has yielded some.
    """
    for ancestor in getattr(algorithm, "__mro__", ()):
        members = vars(ancestor)
        if members.get("metrics") is not None:
            return list(members["metrics"])
        if any(map(inspect.isfunction, members.values())):
            break
    return None


def _announce(
    spec: TrainingSpec, driver: Driver, start: StartingPoint, endpoint: Endpoint | None
) -> None:
    """Log what is about to run, what has changed since its checkpoint, and how to join it."""
    log.info(
        "%s on %s %s",
        spec.algorithm.name,
        spec.recipe.name
        or ("simulators" if spec.settings.simulators.listen else "logged episodes"),
        driver.coordinator.rule,
    )
    log.info(
        "envs %d, workers %d, seed %d, folder %s",
        spec.settings.envs or spec.launched_envs,
        spec.workers or spec.launched_workers,
        spec.seed,
        driver.folder.path,
    )
    if start.checkpoint:
        steps = driver.metrics.counts["env_steps"]
        log.info("resuming from %s, at %s steps", start.path, f"{steps:,}")
        for name, before, after in differences(start.checkpoint.settings, spec.stored):
            log.warning("%s was %s, and is now %s", name, _as_text(before), _as_text(after))
    for key in (*_NEEDED_TO_PLAY, *_NEEDED_TO_TRAIN):
        if has_unnamed(spec.stored[key]):
            is_policy = key == "algo" and has_unnamed(spec.policy.name)
            needed = "resume or evaluate" if key in _NEEDED_TO_PLAY or is_policy else "resume"
            log.warning("%s can't be stored by name: give it again to %s this run", key, needed)
    if endpoint:
        flags = [f"--allow-env {name}" for name in dict.fromkeys(variables_in(spec.stored))]
        log.info("to join: %s", " ".join([endpoint.invitation, *flags]))


def _as_text(value: Any) -> str:
    return "unset" if value is None else str(value)
