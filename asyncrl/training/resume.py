"""Find what a run goes on from, and make its folder ready, losing nothing that was there."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncrl.algorithms.opponents import Opponent
from asyncrl.config.layers import Layer, SettingLayers, overriding
from asyncrl.config.registry import Component, learn_schema
from asyncrl.config.schema import InitSettings
from asyncrl.config.specs import TrainingSpec
from asyncrl.errors import UsageError
from asyncrl.roles.warm_start import WarmStart
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.compatibility import carry_over, is_same_env, refuse_another_run
from asyncrl.storage.folder import Folder
from asyncrl.storage.layout import CONFIG, TENSORBOARD, refuse_link
from asyncrl.storage.migrations import NEWEST_OF_MODEL, upgrade_names, upgrade_settings
from asyncrl.storage.opponents import copy_runs, load_opponents
from asyncrl.storage.trust import TO_TRAIN, check_trust, is_trusted_by, record_own_run

# The settings of `model` that say how observations and actions are treated.
_OF_INPUTS = (
    "normalize_observations",
    "normalize_images",
    "normalize_pictures",
    "mask",
    "max_bound",
    "cnn_padding",
    "board_side",
    "small_boards",
)
_FOR_A_CLONE = {"max_kl": 0.002, "freeze_statistics": True}


class StartingPoint:
    """The checkpoint and the stored settings that an invocation starts from, if there are any.

    They are the folder's own, or those of the run or checkpoint `restore`. `given` are the user's
    settings. Nothing in the folder changes until `prepare_folder`.
    """

    def __init__(self, folder: Folder, restore: Path | None, given: Sequence[Layer]) -> None:
        self.path: Path | None = None
        """Where `checkpoint` is on disk."""
        self.checkpoint: Checkpoint | None = None
        self.has_worked = False
        """Whether this env has been trained on before. It is known after `prepare_folder`."""
        self._folder = folder
        self._given = given
        self._restore: Path | None = None
        self._copies: list[Path] = []

        newest = checkpoints.load_newest(folder.path)
        if newest:
            self.path, self.checkpoint = newest
        if restore is not None:
            self._take_restored(restore)
        self._stored = self._read_stored_settings()

    def layers(self) -> SettingLayers:
        """Return the settings to resolve: those given, over those stored."""
        return SettingLayers(given=self._given, stored=self._stored)

    def suggest_for_warm_start(self, algorithm: Component) -> list[Layer]:
        """Return the settings that weights from `init.run` need.

        Inputs must be treated as they were. A clone is so sure of its actions, and its critic so
        wrong, that ordinary steps would ruin it.
        """
        source = SettingLayers(given=self._given).value("init.run")
        if "model" in self._stored.values or not isinstance(source, str | os.PathLike):
            return []
        theirs = checkpoints.find(source).settings
        values: dict[str, Any] = {"model": {key: theirs["model"][key] for key in _OF_INPUTS}}
        is_clone = "dataset" in theirs["learn"]
        if is_clone and _FOR_A_CLONE.keys() <= learn_schema(algorithm).model_fields.keys():
            values["learn"] = dict(_FOR_A_CLONE)
        return [Layer(f"the run {source}", values)]

    def find_warm_start(self, init: InitSettings) -> WarmStart | None:
        """Return the weights that `init` names, unless the run has a checkpoint of its own."""
        if self.checkpoint or init.run is None:
            return None
        return WarmStart(str(init.run), checkpoints.find(init.run).snapshot.state, init.only)

    def with_opponents(self, spec: TrainingSpec) -> TrainingSpec:
        """Return `spec` with its fixed opponents. Other runs are as they were when first named."""
        settings = spec.settings
        records = copy_runs(
            [*settings.self_play.opponents, *settings.eval.against],
            trust=is_trusted_by(self._given),
            run=self._folder.path,
            saved=self.checkpoint.opponents if self.checkpoint else None,
        )

        def load(key: str, given: list[Any]) -> tuple[Opponent, ...]:
            return load_opponents(given, records, stored=self.layers().is_stored(key), key=key)

        return replace(
            spec,
            opponents=load("self_play.opponents", settings.self_play.opponents),
            against=load("eval.against", settings.eval.against),
            opponent_records=records,
        )

    def check_trust(self) -> None:
        """Refuse stored settings that name code or variables which the user has not accepted."""
        run = checkpoints.run_of(self.path) if self.path else self._folder.path
        check_trust(
            run,
            self._stored.nested(),
            TO_TRAIN,
            overriding(self._given),
            trust=is_trusted_by(self._given),
        )

    def upgrade(self, env: Component | None, algorithm: Component) -> None:
        """Give a run of an earlier release the settings that its algorithm has gained since."""
        if self.checkpoint is None:
            return
        old = self.checkpoint.settings
        refuse_another_run(
            self._folder.path, old, {"env": env and env.name, "algo": algorithm.name}
        )
        learn = learn_schema(algorithm, old["learn"])
        stored = {"version": old["version"]} | self._stored.nested()
        # An edited `config.yaml` may lack these too, so the checkpoint says what they are.
        newest = {key: old["model"][key] for key in NEWEST_OF_MODEL}
        stored["model"] = newest | (stored.get("model") or {})
        self._stored = replace(self._stored, values=upgrade_settings(stored, learn))
        self.checkpoint = replace(self.checkpoint, settings=upgrade_settings(old, learn))

    def prepare_folder(self, spec: TrainingSpec) -> None:
        """Refuse a spec that can't go on from here. Otherwise, make the folder its own."""
        folder = self._folder
        self.has_worked = self._has_trained_on(spec.stored)
        if self.path and self.checkpoint:
            refuse_another_run(folder.path, self.checkpoint.settings, spec.stored)
            replay = spec.settings.replay
            self.checkpoint = carry_over(self.path, self.checkpoint, spec.stored, replay)
        if any(sink.name.strip().lower() == TENSORBOARD for sink in spec.sinks):
            refuse_link(folder.path / TENSORBOARD)
        record_own_run(folder.path, spec.stored, spec.policy.name)
        if self._restore or not self.checkpoint:
            folder.set_aside_unsaved_run()
        if self._restore or not (folder.path / CONFIG).exists():
            folder.write_config(spec.stored)
        if self._restore and self.path:
            self._copies = checkpoints.copy_into(folder.path, self.path)
            self.path = self._copies[-1]
        folder.begin()

    @contextmanager
    def undoing_if_refused(self, has_begun: Callable[[], bool]) -> Iterator[None]:
        """Undo `prepare_folder` if the block raises `UsageError` before the run `has_begun`."""
        try:
            yield
        except UsageError as error:
            if has_begun():
                raise
            checkpoints.discard_copy(self._copies)
            self._folder.put_back_unsaved_run()
            if self._restore is None:
                raise
            raise UsageError(f"with the checkpoint from {self._restore}, {error}") from error

    def _take_restored(self, restore: Path) -> None:
        path, checkpoint = checkpoints.locate(restore)
        if self.path is None:
            self.path = path
            self.checkpoint = checkpoint
            self._restore = restore
        elif not checkpoints.is_copy(self.path, path):
            raise UsageError(
                f"{self._folder.path} holds a run whose newest checkpoint is not {path}. "
                "Leave out --restore to resume it, or choose another folder."
            )

    def _read_stored_settings(self) -> Layer:
        """Read `config.yaml`, which the user may have edited; or else the checkpoint's."""
        # A run that never saved has nothing to go on from, so a full command starts it afresh.
        given = SettingLayers(given=self._given)
        is_full = any(given.value(key) is not None for key in ("env", "simulators.listen"))
        starts_afresh = self.checkpoint is None and is_full
        config = None if self._restore or starts_afresh else self._folder.read_config()
        if config:
            return replace(config, values=upgrade_names(config.values))
        return Layer("the checkpoint", self.checkpoint.settings if self.checkpoint else {})

    def _has_trained_on(self, settings: Mapping[str, Any]) -> bool:
        """Say whether the folder shows that an env with these settings has ever worked."""
        if self.checkpoint:
            before = self.checkpoint.settings
            counts = self.checkpoint.metrics["counts"]
        else:
            counts = self._folder.last_row()
            config = self._folder.read_config() if counts else None
            if config is None:
                return False
            before = {"env": None} | config.nested()
        return is_same_env(before, settings) and bool(counts["episodes"] or counts["trained_steps"])
