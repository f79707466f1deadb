"""Where experience waits for the learner. `source.py` says what each kind of replay must do."""

from asyncrl.replay.buffer import Buffer, ReplaySpec

__all__ = ["Buffer", "ReplaySpec"]
