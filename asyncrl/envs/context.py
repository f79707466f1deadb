"""What an env may know of, and ask of, the run it is in."""

from contextvars import ContextVar
from dataclasses import dataclass

from asyncrl.actors import Restart


class RestartEnv(Restart):
    """Raise this in an env to have it closed and rebuilt, with no error logged.

    `RestartEnv("no licence free", delay=5)` waits five seconds first.
    """


@dataclass(frozen=True)
class EnvContext:
    """Tells an env which copy it is, and where it runs."""

    index: int
    """From 0; unique in the run and the same after a restart, so a port can be derived from it.

    A vector env is told the index of its first sub-env.
    """
    worker: int
    """From 1, or 0 in the main process."""
    restarts: int
    """How many times this env was built before, in this invocation."""
    seed: int
    """What its first `reset` is given."""
    evaluation: bool
    """Whether it plays for an evaluation."""


CURRENT: ContextVar[EnvContext | None] = ContextVar("asyncrl.env_context", default=None)


def env_context() -> EnvContext:
    """Describe the calling env. Works in its constructor, `reset`, `step` and `close`.

    An env that was built by hand, outside asyncrl, is told that it is a lone env 0.
    """
    return CURRENT.get() or EnvContext(index=0, worker=0, restarts=0, seed=0, evaluation=False)
