"""Logged episodes, in folders or in Minari's datasets, to be read one at a time in any order."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from asyncrl.data.episode_files import episode_paths, read_episode
from asyncrl.data.episodes import Recording
from asyncrl.data.minari_datasets import minari_readers
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.secret_values import fill_secrets, note_secrets

_MINARI_ID = re.compile(r"\w[\w/-]*-v\d+")


def is_minari_id(source: str) -> bool:
    """Say whether `source` names a Minari dataset. A folder or a file of that name comes first."""
    return bool(_MINARI_ID.fullmatch(source)) and not Path(source).exists()


def absolute_source(source: object) -> str:
    """Return a source with any path made absolute, so that a run resumes from anywhere."""
    name = str(source)
    if is_minari_id(name) or note_secrets(name):
        return name
    return str(Path(name).expanduser().absolute())


def episode_readers(sources: Sequence[str]) -> list[tuple[str, Callable[[], Recording]]]:
    """Return a function that reads each episode of `sources`, with the name of where it is."""
    readers: list[tuple[str, Callable[[], Recording]]] = []
    for source in map(fill_secrets, sources):
        if is_minari_id(source):
            readers += [(source, read) for read in minari_readers(source)]
        else:
            readers += [(str(path), partial(read_episode, path)) for path in episode_paths(source)]
    return readers


def logged_spaces(sources: Sequence[str]) -> Spaces:
    """Return the spaces of the first episode of `sources`."""
    readers = episode_readers(sources)
    if not readers:
        raise UsageError(f"{', '.join(sources)} has no episodes. Record some.")
    _, read = readers[0]
    return read().spaces
