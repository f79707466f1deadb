"""Move episodes to and from Minari's local datasets, losing nothing. See docs/data.md."""

import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces as kinds

from asyncrl.data.episode_files import EpisodeFolder, episode_paths, pack, read_episode
from asyncrl.data.episodes import RANDOM, Recording
from asyncrl.data.joint import is_joint
from asyncrl.data.spaces import NUMERIC, Space, Spaces, assemble, leaves
from asyncrl.data.trees import Tree, as_array, follow, path_name, tree_leaves, tree_map
from asyncrl.errors import UsageError, import_extra

_REST = "asyncrl"
"""The folder, in a dataset, of what Minari has no place for: an episode file less its steps."""
_PLACED = ("dataset", "seed", "options")
# Minari works these out for each dataset and episode. All other metadata is carried over.
_DERIVED = {
    "action_space", "data_format", "dataset_id", "dataset_size", "id", "jpeg_encoding",
    "minari_version", "observation_space", "total_episodes", "total_steps",
}  # fmt: skip


def to_minari(folder: str | os.PathLike[str], dataset_id: str) -> None:
    """Make a local Minari dataset of the episodes in `folder`, one in memory at a time."""
    minari, paths = _import_minari(), episode_paths(folder)
    first = read_episode(paths[0])
    _check_spaces(first.spaces)
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise UsageError(
            f"'{dataset_id}' is no id for Minari. Give one like cartpole/expert-v0."
        ) from None
    if (home := minari.storage.get_dataset_path(dataset_id)).exists():
        raise UsageError(f"Minari has a dataset {dataset_id} already. Give another id.")

    notes: list[dict[str, Any]] = []

    def buffers() -> Iterator[Any]:
        (home / _REST).mkdir()
        for number, path in enumerate(paths):
            if (episode := read_episode(path)).spaces != first.spaces:
                raise UsageError(f"{path} has other spaces than {paths[0]}. Keep them apart.")
            notes.append({k: v for k, v in episode.metadata.items() if k not in _PLACED})
            rest = replace(episode, observations=(), actions=())
            (home / _REST / f"{number}.msgpack").write_bytes(pack(rest))
            yield minari.data_collector.EpisodeBuffer(id=number, **_fields(episode))

    try:
        with warnings.catch_warnings(
            action="ignore", category=UserWarning
        ):  # That credits are missing.
            dataset = minari.create_dataset_from_buffers(
                dataset_id,
                buffers(),
                observation_space=first.spaces.observation,
                action_space=first.spaces.action,
                jpeg_encoding=False,
            )
        dataset.storage.update_episode_metadata(map(_flat, notes))
        credits = first.metadata.get("dataset", {})
        dataset.storage.update_metadata(
            {k: set(v) if k in ("author", "author_email") else v for k, v in credits.items()}
        )
    except BaseException:
        shutil.rmtree(home, ignore_errors=True)
        raise


def from_minari(dataset_id: str, folder: str | os.PathLike[str]) -> None:
    """Write each episode of a local Minari dataset to `folder`."""
    out = EpisodeFolder(folder)
    for read in minari_readers(dataset_id):
        out.write(read())


def minari_readers(dataset_id: str) -> list[Callable[[], Recording]]:
    """Return a function that reads each episode of a local Minari dataset."""
    minari = _import_minari()
    try:
        dataset = minari.load_dataset(dataset_id)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Minari can't load {dataset_id}: {error} Try `minari list local`."
        ) from None
    storage, spaces = dataset.storage, Spaces(dataset.observation_space, dataset.action_space)
    about = storage.read_raw_metadata(storage.data_path)
    credits = {key: value for key, value in about.items() if key not in _DERIVED}

    def read(number: int) -> Recording:
        data = dataset[number]
        if (path := Path(storage.data_path).parent / _REST / f"{data.id}.msgpack").exists():
            episode = read_episode(path)
        else:
            [own] = storage.get_episode_metadata([dataset.episode_indices[number]])
            kept = {k: v for k, v in own.items() if k not in _DERIVED and v is not None}
            episode = _adopt(data, spaces, kept | {"dataset": credits})
        steps: dict[str, Any] = {
            "observations": _arrays(data.observations, episode.spaces.observation),
            "actions": _arrays(data.actions, episode.spaces.action),
            "rewards": np.asarray(data.rewards),
            "terminated": bool(data.terminations[-1]),
            "truncated": bool(data.truncations[-1]),
        }
        return replace(episode, **steps)

    return [partial(read, number) for number in range(len(dataset))]


def _import_minari() -> Any:
    for needed in ("h5py", "PIL"):
        import_extra(needed, "minari")
    return import_extra("minari", "minari")


def _check_spaces(spaces: Spaces) -> None:
    if is_joint(spaces.observation):
        raise UsageError("these episodes have many agents, and Minari's have one.")
    for space in (spaces.observation, spaces.action):
        for path, leaf in leaves(space):
            if not (isinstance(leaf, (*NUMERIC, kinds.Text)) and _has_plain_keys(space, path)):
                raise UsageError(
                    f"Minari can't hold '{path_name(path)}', {leaf!r:.60}. It takes numbers and "
                    "text, under keys that are text with no slash."
                )


def _has_plain_keys(space: Any, path: tuple[Any, ...]) -> bool:
    holders = (follow(space, path[:end]) for end in range(len(path)))
    return all(
        isinstance(h, kinds.Tuple) or _is_plain_key(k) for h, k in zip(holders, path, strict=True)
    )


def _is_plain_key(key: Any) -> bool:
    return isinstance(key, str) and "/" not in key and key not in ("", ".")


def _fields(episode: Recording) -> dict[str, Any]:
    """Return an episode as the fields of Minari's `EpisodeBuffer`."""
    is_last = np.arange(len(episode)) == len(episode) - 1
    steps = episode.observations, episode.actions
    observations, actions = tree_map(lambda x: x.tolist() if x.dtype == object else x, steps)
    return {
        "seed": episode.metadata.get("seed"),
        "options": episode.metadata.get("options"),
        "observations": observations,
        "actions": actions,
        "rewards": episode.rewards,
        "terminations": is_last & episode.terminated,
        "truncations": is_last & episode.truncated,
        "infos": _columns(episode.infos) or None,
    }


def _columns(infos: list[Any]) -> dict[str, Any]:
    """Undo `_info`, for entries that are numbers of one shape, or text."""
    if not all(isinstance(info, dict) for info in infos):
        return {}
    columns: dict[str, Any] = {}
    for key in filter(_is_plain_key, infos[0] | infos[1]):
        has = [key in info for info in infos]
        values = [info[key] for info in infos if key in info]
        if all(isinstance(value, dict) for value in values):
            column: Any = _columns([info.get(key, {}) for info in infos]) or None
        elif all(has[1:]):
            column = _column(values)
        elif not any(has[1:]) and (column := _column(values)) is not None:
            size = len(column[0]) if np.ndim(column[0]) else None
            is_ambiguous = isinstance(column[0], str) or size in (len(infos), len(infos) - 1)
            column = None if is_ambiguous else column[0]
        else:
            column = None
        if column is not None:
            columns[key] = column
    return columns


def _column(values: list[Any]) -> Any:
    if all(isinstance(value, str) and value.isprintable() for value in values):
        return values
    are_numbers = all(isinstance(value, int | float | np.ndarray | np.generic) for value in values)
    if not (are_numbers and len(set(map(np.shape, values))) == 1):
        return None
    return array if (array := np.array(values)).dtype.kind in "biuf" and array.size else None


def _flat(notes: dict[str, Any]) -> dict[str, Any]:
    """Flatten nested metadata into keys with slashes.

    Minari reads a key with slashes as nested.
    """
    return {path_name(path): value for path, value in tree_leaves(notes)}


def _adopt(data: Any, spaces: Spaces, metadata: dict[str, Any]) -> Recording:
    """Return an episode of Minari's own, less its steps."""
    count = len(data.rewards)
    if not count or np.any(data.terminations[:-1]) or np.any(data.truncations[:-1]):
        raise UsageError(f"episode {data.id} is empty, or goes on after its end. Filter it out.")
    return Recording(
        id=int(data.id),
        env=0,
        start=0,
        observations=(),
        infos=[_info(data.infos or {}, row, count) for row in range(count + 1)],
        actions=(),
        rewards=np.zeros(count),
        extras={},
        versions=np.full(count, RANDOM),
        state=(),
        spaces=spaces,
        metadata=metadata,
    )


def _info(columns: Mapping[str, Any], row: int, steps: int) -> dict[str, Any]:
    """Return one row's info, from Minari's columns of infos.

    A column has an entry for each row or for each step. Any other value goes with the first.
    """
    info: dict[str, Any] = {}
    for key, column in columns.items():
        size = len(column) if isinstance(column, list) or np.ndim(column) else 0
        if isinstance(column, Mapping):
            info[key] = _info(column, row, steps)
        elif size == steps + 1 or (size == steps and row):
            value = column[row - (size == steps)]
            info[key] = value.decode() if isinstance(value, bytes) else value
        elif size != steps and not row:
            info[key] = column
    return info


def _arrays(columns: Tree, space: Space) -> Tree:
    return assemble(space, (as_array(follow(columns, path)) for path, _ in leaves(space)))
