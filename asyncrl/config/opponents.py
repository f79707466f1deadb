"""Tell apart the ways to give an opponent, and find the names to store for them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asyncrl.config import names
from asyncrl.errors import UsageError

RANDOM = "random"


def is_random(given: Any) -> bool:
    return isinstance(given, str) and given.strip().lower() == RANDOM


def is_run(given: Any) -> bool:
    """Say whether an opponent is the path of a run or a checkpoint, and not a class or its name."""
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    if is_random(given) or names.is_unnamed(given):
        return False
    return ":" not in given or Path(given).expanduser().is_dir()


def name_opponents(opponents: Sequence[Any]) -> list[str]:
    """Return the name to store for each, which holds in any folder."""
    return [_name(given) for given in opponents]


def label_opponents(stored_names: Sequence[str]) -> list[str]:
    """Return a short name for each, for its metrics. One that is taken gets a number."""
    labels: list[str] = []
    for name in stored_names:
        stem = (
            Path(name).name if is_run(name) else name.removeprefix("<unnamed ").rpartition(":")[2]
        )
        stem = re.sub(r"[^\w.-]", "", stem) or "opponent"
        labels.append(f"{stem}-{len(labels) + 1}" if stem in labels else stem)
    return labels


def _name(given: Any) -> str:
    if is_random(given):
        return RANDOM
    if is_run(given):
        return str(Path(given).expanduser().absolute())
    if isinstance(given, str):
        return names.absolute(given.strip())
    if not (isinstance(given, type) and hasattr(given, "act")):
        raise UsageError(
            f"an opponent can't be {given!r:.80}. Give 'random', the path of a run or a "
            "checkpoint, or a class with an act method."
        )
    return names.name_of(given)
