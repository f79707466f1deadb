"""Find what a run goes on from, and make its folder ready, losing nothing that was there."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncrl.config.layers import Layer, flatten, merge
from asyncrl.config.registry import Component
from asyncrl.config.resolve import TrainingPlan, learn_schema
from asyncrl.errors import UsageError
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.compatibility import carry_over, is_same_env, refuse_another_run
from asyncrl.storage.folder import Folder
from asyncrl.storage.layout import CONFIG, TENSORBOARD, refuse_link
from asyncrl.storage.migrations import upgrade_names, upgrade_settings
from asyncrl.storage.trust import TO_TRAIN, check_trust, record_own_run

_OF_INPUTS = (
    "normalize_observations",
    "normalize_images",
    "mask",
    "max_bound",
    "cnn_padding",
    "board_side",
)


def warm_start_layers(stored: Layer, given: Sequence[Layer]) -> list[Layer]:
    """Weights from `init.run` expect observations and actions to be treated as they were there."""
    source = dict(flatten(merge(given))).get("init.run")
    if "model" in stored.values or not isinstance(source, str | os.PathLike):
        return []
    model = checkpoints.find(source).settings["model"]
    return [Layer(f"the run {source}", {"model": {key: model[key] for key in _OF_INPUTS}})]


class Origin:
    """The checkpoint and the settings that an invocation starts from, if there are any.

    Nothing in the folder changes until `prepare`.
    """

    def __init__(self, folder: Folder, restore: Path | None, *, gives_env: bool) -> None:
        self.resumed: tuple[Path, Checkpoint] | None = checkpoints.load_newest(folder.path)
        self.has_worked = False
        """Whether this env has been trained on before. It is known after `prepare`."""
        self.is_in_use: Callable[[], bool] = lambda: False
        """Whether the run has begun, after which nothing is undone."""
        self._folder = folder
        self._restore: Path | None = None
        self._copies: list[Path] = []
        if restore is not None:
            self._take_restored(restore)
        # A run that never saved has nothing to go on from, so a full command starts it afresh.
        reads_config = not self._restore and (self.resumed or not gives_env)
        config = folder.read_config() if reads_config else None
        if config:
            config = replace(config, values=upgrade_names(config.values))
        self.stored = config or Layer(
            "the checkpoint", self.resumed[1].settings if self.resumed else {}
        )

    def check_trust(self, given: Mapping[str, Any], *, trust: bool) -> None:
        run = checkpoints.run_of(self.resumed[0]) if self.resumed else self._folder.path
        check_trust(run, self.stored.nested(), TO_TRAIN, given, trust=trust)

    def upgrade(self, env: Component, algorithm: Component) -> None:
        """Give a run of an earlier release the settings that its algorithm has gained since."""
        if self.resumed is None:
            return
        path, checkpoint = self.resumed
        names = {"env": env.name, "algo": algorithm.name}
        refuse_another_run(self._folder.path, checkpoint.settings, names)
        learn = learn_schema(algorithm, checkpoint.settings["learn"])
        if checkpoint.settings["version"] == 1:
            self.stored = replace(self.stored, values=upgrade_settings(self.stored.nested(), learn))
        settings = upgrade_settings(checkpoint.settings, learn)
        self.resumed = path, replace(checkpoint, settings=settings)

    def prepare(self, plan: TrainingPlan) -> None:
        """Refuse a plan that can't go on from here. Otherwise, make the folder its own."""
        folder = self._folder
        self.has_worked = self._has_trained_on(plan.stored)
        if self.resumed:
            path, checkpoint = self.resumed
            refuse_another_run(folder.path, checkpoint.settings, plan.stored)
            self.resumed = path, carry_over(path, checkpoint, plan.stored, plan.settings.replay)
        if any(sink.name.strip().lower() == TENSORBOARD for sink in plan.sinks):
            refuse_link(folder.path / TENSORBOARD)
        record_own_run(folder.path, plan.stored, plan.policy.name)
        if self._restore or not self.resumed:
            folder.set_aside_unsaved_run()
        if self._restore or not (folder.path / CONFIG).exists():
            folder.write_config(plan.stored)
        if self._restore and self.resumed:
            self._copies = checkpoints.copy_into(folder.path, self.resumed[0])
            self.resumed = self._copies[-1], self.resumed[1]
        folder.begin()

    @contextmanager
    def undoing_if_refused(self) -> Iterator[None]:
        """Undo `prepare`, if the run is refused before it has begun."""
        try:
            yield
        except UsageError as error:
            if self.is_in_use():
                raise
            checkpoints.discard_copy(self._copies)
            self._folder.put_back_unsaved_run()
            if self._restore is None:
                raise
            raise UsageError(f"with the checkpoint from {self._restore}, {error}") from error

    def _take_restored(self, restore: Path) -> None:
        source = checkpoints.locate(restore)
        if self.resumed is None:
            self.resumed, self._restore = source, restore
        elif not checkpoints.is_copy(self.resumed[0], source[0]):
            raise UsageError(
                f"{self._folder.path} holds a run whose newest checkpoint is not {source[0]}. "
                "Leave out --restore to resume it, or choose another folder."
            )

    def _has_trained_on(self, settings: Mapping[str, Any]) -> bool:
        if self.resumed:
            before, counts = self.resumed[1].settings, self.resumed[1].metrics["counts"]
        elif (counts := self._folder.last_row()) and (config := self._folder.read_config()):
            before = {"env": None} | config.nested()
        else:
            return False
        return is_same_env(before, settings) and bool(counts["episodes"] or counts["trained_steps"])
