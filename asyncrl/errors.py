"""The errors: the caller asked for something wrong, the run broke, or one remote call did."""

import difflib
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from asyncrl.safe_text import safe_text


class _SafeError(Exception):
    """An error whose text may quote an env, and so is made safe to show."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(safe_text(x) if isinstance(x, str) else x for x in arguments))


class UsageError(_SafeError, ValueError):
    """A setting, name or file is wrong. Nothing is retried; the command exits 2."""


class SharedCopies(UsageError):
    """Copies of an env can't share a process. With one each, they would work."""


class RunFailed(_SafeError, RuntimeError):
    """A fault that restarts could not cure. The command exits 1."""


class CallFailed(_SafeError, RuntimeError):
    """A call into a worker raised, or its process died. The text has the remote traceback."""


@contextmanager
def raising_causes() -> Iterator[None]:
    """Raise what caused a `RunFailed` in its place, so that its own traceback is all that shows."""
    try:
        yield
    except RunFailed as failure:
        cause: BaseException = failure
        while isinstance(cause, RunFailed) and cause.__cause__:
            cause = cause.__cause__
    else:
        return
    raise cause


def suggest(name: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Return a sentence that offers the nearest of `choices`; or `otherwise`, or a list of some."""
    by_lower = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    names = sorted(by_lower.values())
    if otherwise or not names:
        return otherwise or "There is none to choose from."
    return f"Choose from: {', '.join(names[:48])}{', ...' if len(names) > 48 else '.'}"


def one_line(text: object, limit: int = 1000) -> str:
    """Return what a peer said, in a form that can't forge a line of a log or steer a terminal."""
    return "".join(c if c.isprintable() else " " for c in str(text)[:limit])


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that needs one of the package's extras, or say how to get that."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"this needs {error.name}. {how_to_install(extra)}") from None


def how_to_install(extra: str) -> str:
    """Name the extra's own packages, since `asyncrl` on PyPI is not this project."""
    from importlib.metadata import requires  # Slow to import, and seldom needed.

    packages = []
    for requirement in requires("asyncrl") or ():
        package, _, condition = requirement.partition(";")
        if condition.replace('"', "'").strip() == f"extra == '{extra}'":
            packages.append(package.strip())
    return f"Install it with: pip install {shlex.join(packages)}"
