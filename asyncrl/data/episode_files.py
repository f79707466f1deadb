"""Episodes on disk, a versioned msgpack file for each. See docs/formats.md."""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncrl.data.episodes import Recording
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.files import replace_file
from asyncrl.wire import decode, encode

FORMAT = 1
_CRC = 4  # Bytes, at the very end.


class EpisodeFolder:
    """A folder that episodes are written to, which is made with the first of them.

    If it is to be `fresh`, one that already has episodes is refused.
    """

    def __init__(self, path: str | os.PathLike[str], *, fresh: bool = True) -> None:
        self.path = Path(path).expanduser().absolute()
        if os.path.lexists(self.path) and (not self.path.is_dir() or (fresh and _list(self.path))):
            raise UsageError(f"{path} is a file, or holds episodes. Choose another folder.")

    def write(self, episode: Recording) -> None:
        """Write an episode, or a chunk of one, to a file of its own."""
        name = f"{episode.id:06d}"
        if episode.start > 0:
            name += f"-{episode.start}"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            replace_file(self.path / f"{name}.msgpack", pack(episode), durably=False)
        except OSError as error:
            raise UsageError(
                f"can't write episodes in {self.path}: {error.strerror}. Choose another folder."
            ) from None


def pack(episode: Recording) -> bytes:
    """Return the bytes of an episode's file, which end with their checksum."""
    fields = dict(vars(episode))
    spaces = fields.pop("spaces").describe()
    contents = {"format": FORMAT, "spaces": spaces, "episode": fields, "crc32": bytes(_CRC)}
    data = encode(contents)[:-_CRC]
    return data + zlib.crc32(data).to_bytes(_CRC)


def read_episodes(source: str | os.PathLike[str]) -> Iterator[Recording]:
    """Yield the episodes in a folder, in the order of their ids; or the one in a file."""
    return map(read_episode, episode_paths(source))


def episode_paths(source: str | os.PathLike[str]) -> list[Path]:
    """List the episode files in a folder, in the order of their ids; or the one file named."""
    path = Path(source).expanduser()
    if not (paths := [path] if path.is_file() else _list(path)):
        raise UsageError(f"{source} holds no episodes. Give a folder that --out or record wrote.")
    return sorted(paths, key=lambda path: [(len(part), part) for part in path.stem.split("-")])


def read_episode(path: Path) -> Recording:
    """Read one episode file. One that is damaged, or of a newer format, raises `UsageError`."""
    try:
        contents: Any = decode(data := path.read_bytes())
        if (version := contents["format"]) <= FORMAT:
            crc = zlib.crc32(memoryview(data)[:-_CRC]).to_bytes(_CRC)
            if contents.get("crc32", crc) != crc:
                raise ValueError("it does not match its checksum")
            return Recording(**contents["episode"], spaces=Spaces.restore(contents["spaces"]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a whole episode: {error}. Move it away.") from None
    raise UsageError(f"{path} has format {version}; this asyncrl reads up to {FORMAT}. Upgrade it.")


def _list(folder: Path) -> list[Path]:
    return list(folder.glob("[!.]*.msgpack"))
