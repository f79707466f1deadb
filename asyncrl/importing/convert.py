"""`import_model`: make a run of a model that Stable-Baselines3 saved.

The run has one checkpoint, at no steps, whose learner holds the model's networks. All is read and
checked before the folder is touched.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from anyio.to_thread import run_sync

from asyncrl.actors import open_fork_server
from asyncrl.config import limits, registry
from asyncrl.config.layers import Layer, SettingLayers, are_equal, check, flatten, merge, source_of
from asyncrl.config.resolve import find_env
from asyncrl.config.schema import Settings
from asyncrl.config.sources import read_config
from asyncrl.config.specs import TrainingSpec
from asyncrl.config.training import resolve_training
from asyncrl.data.spaces import MASK, Spaces, has_mask
from asyncrl.errors import UsageError
from asyncrl.importing.archives import refusing_damage
from asyncrl.importing.networks import Parameters, read_parameters
from asyncrl.importing.saved_model import SavedModel
from asyncrl.importing.settings import required_settings, suggested_settings
from asyncrl.importing.spaces import check_env_spaces, read_spaces
from asyncrl.importing.vec_normalize import Normalization, read_normalization, shows_vec_normalize
from asyncrl.roles.messages import Snapshot
from asyncrl.runtime.placement import modules_to_preload
from asyncrl.simulators.spaces import find_spaces
from asyncrl.stats.metrics import Metrics
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.folder import open_folder
from asyncrl.storage.layout import BEST, CONFIG, METRICS
from asyncrl.storage.trust import record_own_run

log = logging.getLogger("asyncrl")

_VEC_NORMALIZE = "vec_normalize"  # It comes among the settings, but only importing knows it.


@dataclass(frozen=True, kw_only=True)
class _Source:
    """All that is read from a model's files."""

    model: SavedModel
    spaces: Spaces
    parameters: Parameters
    normalization: Normalization
    required: dict[str, Any]
    """The settings that the user can't change."""
    suggested: dict[str, Any]


async def import_model(
    file: str | os.PathLike[str],
    *,
    dir: str | os.PathLike[str],
    config: str | Path | None = None,
    **settings: Any,
) -> Path:
    """Make a new run in `dir` of a Stable-Baselines3 model with dense layers, and return `dir`.

    The run's greedy actions are the model's. `settings` name its `env`, and override the model's
    hyperparameters. For a model that was trained under a `VecNormalize`, `vec_normalize` is the
    file of its statistics. Nothing is unpickled, and Stable-Baselines3 need not be installed.
    """
    files = [] if config is None else [read_config(config)]
    return await import_with_layers(
        Path(file), [*files, Layer("the arguments", settings | {"dir": dir})]
    )


async def import_with_layers(file: Path, given: Sequence[Layer]) -> Path:
    """Do what `import_model` does, for settings in layers."""
    values = merge(given)
    given = [_without(_VEC_NORMALIZE, layer) for layer in given]
    folder = _find_folder(values, given)
    _refuse_existing_run(folder)
    source = await run_sync(_read_source, _find_file(file), values.get(_VEC_NORMALIZE))
    spec = await _resolve(source, given)

    async with open_fork_server(modules_to_preload(spec.recipe.source)) as forks:
        spaces = await find_spaces(spec, None, forks)
    assert spaces is not None
    check_env_spaces(source.model, source.spaces, spaces)
    limits.check_spaces(spec.settings, spec.traits.unroll, spaces)
    if has_mask(spaces.observation):
        log.warning("the run obeys the observation's %s, which the model was free to break", MASK)

    from asyncrl.importing.learner import make_snapshot  # Only now is torch needed.

    snapshot = await run_sync(
        partial(make_snapshot, saved=source.spaces, env=spaces),
        spec,
        source.parameters,
        source.normalization,
    )
    return _write_run(folder, spec, spaces, snapshot)


def _without(key: str, layer: Layer) -> Layer:
    return replace(layer, values={name: x for name, x in layer.values.items() if name != key})


def _find_file(file: Path) -> Path:
    """Return the model's path. As in `model.save`, its `.zip` may be left off."""
    file = file.expanduser()
    with_suffix = Path(f"{file}.zip")
    with suppress(OSError):  # Reading it will say what is wrong.
        if with_suffix.is_file() and not file.is_file():
            return with_suffix
    return file


def _find_folder(values: Mapping[str, Any], given: Sequence[Layer]) -> Path:
    if values.get("env") is None:
        raise UsageError("the model's file doesn't say which env it plays. Name that with --env.")
    folder = check(Settings, {"dir": values.get("dir")}, given).dir
    if folder is None:
        raise UsageError("the new run needs a folder. Name one with --dir.")
    return folder.expanduser()


def _refuse_existing_run(folder: Path) -> None:
    has_checkpoint = checkpoints.numbered(folder) or checkpoints.numbered(folder / BEST)
    if has_checkpoint or all(os.path.lexists(folder / name) for name in (CONFIG, METRICS)):
        raise UsageError(f"{folder} holds a run already. Choose another --dir.")


def _read_source(file: Path, vec_normalize: Any) -> _Source:
    with refusing_damage(file, "model.save"):
        model = SavedModel(file)
        spaces = read_spaces(model)
        parameters = read_parameters(model, spaces)
        normalization = _find_normalization(model, spaces, vec_normalize)
        return _Source(
            model=model,
            spaces=spaces,
            parameters=parameters,
            normalization=normalization,
            required=required_settings(model, parameters.networks, normalization),
            suggested=suggested_settings(model),
        )


def _find_normalization(model: SavedModel, spaces: Spaces, vec_normalize: Any) -> Normalization:
    """Read the user's `vec_normalize`: a file; or false, for their word that none is needed."""
    if isinstance(vec_normalize, str | os.PathLike):
        return read_normalization(Path(vec_normalize).expanduser(), spaces.observation)
    if vec_normalize is False:
        return Normalization()
    if vec_normalize is not None:
        raise UsageError(f"'{_VEC_NORMALIZE}' should be a file that VecNormalize saved, or false.")
    if shows_vec_normalize(model, spaces.observation):
        raise UsageError(
            f"{model.path} was trained under VecNormalize, and doesn't hold its statistics. Give "
            f"the file that VecNormalize.save wrote, with --set {_VEC_NORMALIZE}=FILE. If the "
            f"observations were not normalised, --set {_VEC_NORMALIZE}=false will do."
        )
    if model.algorithm != "ppo":
        log.warning(
            "the file doesn't show whether the model was trained under VecNormalize. If it was, "
            "import it again with --set %s=FILE",
            _VEC_NORMALIZE,
        )
    return Normalization()


async def _resolve(source: _Source, given: Sequence[Layer]) -> TrainingSpec:
    """Lay the user's settings over the model's, and refuse any that its networks rule out."""
    required = dict(flatten(source.required)) | {"restore": None, "init.run": None}
    for name, value in flatten(merge(given)):
        if name == "algo" and isinstance(value, str):
            value = value.lower()
        is_fixed = name in required or name.startswith("model.distributions.")
        needed = required.get(name)
        if is_fixed and not are_equal(value, needed):
            raise UsageError(
                f"'{name}'{source_of(tuple(name.split('.')), given)} can't be {value!r:.80}: the "
                f"model needs it to be {'unset' if needed is None else needed}. "
                "Leave it out."
            )
    where = str(source.model.path)
    layers = SettingLayers(
        given=given, suggested=[Layer(where, source.suggested), Layer(where, source.required)]
    )
    algorithm = await registry.load_algorithm(source.required["algo"], stored=False)
    return resolve_training(layers, find_env(layers), algorithm)


def _write_run(path: Path, spec: TrainingSpec, spaces: Spaces, snapshot: Snapshot) -> Path:
    metrics = Metrics(spec.window)
    checkpoint = Checkpoint(
        settings=spec.stored,
        policy=spec.policy.name,
        spaces=spaces,
        snapshot=snapshot,
        metrics=metrics.save(),
    )
    with open_folder(path, label="") as folder:
        _refuse_existing_run(folder.path)  # One may have come and gone while the env was built.
        record_own_run(folder.path, spec.stored, spec.policy.name)
        try:
            checkpoints.save(folder.path, checkpoint, metrics.row())
        except OSError as error:
            with suppress(OSError):
                (folder.path / checkpoints.FOLDER).rmdir()
            raise UsageError(
                f"can't write the run in {folder.path}: {error.strerror}. Choose another --dir."
            ) from None
        folder.write_config(spec.stored)
        return folder.path
