"""Put a monitor and a recorder around an env, if its settings ask for them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from asyncrl.envs.joint import JointEnv
from asyncrl.envs.monitor import Monitor, Switches
from asyncrl.envs.recorder import Recorder, RecordSpec
from asyncrl.stats.journal import Journal
from asyncrl.stats.rollup import Declared, Inbox


@dataclass(frozen=True)
class WatchSpec:
    """With `declared` None, envs have no journal, and so pay nothing for one."""

    declared: Declared | None = None
    switches: Switches = field(default_factory=Switches)
    record: RecordSpec | None = None

    def attach(
        self,
        env: Any,
        journal: Journal | None,
        index: int = 0,
        on_error: Callable[[Exception], None] | None = None,
    ) -> Any:
        """Return `env`, watched. Many agents are monitored one by one, and recorded jointly."""
        if journal and isinstance(env, JointEnv):
            env.env = Monitor(env.env, journal, self.switches)
        elif journal:
            env = Monitor(env, journal, self.switches)
        return Recorder(env, self.record, index, journal, on_error) if self.record else env


class Watched(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Makes what `attach` returned an env that Gymnasium's tools accept."""

    def __init__(self, env: Any, tapped: Any, journal: Journal) -> None:
        super().__init__(env)
        self.journal, self._tapped = journal, tapped

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        return self._tapped.reset(*arguments, **keywords)

    def step(self, action: Any) -> Any:
        return self._tapped.step(action)

    def close(self) -> Any:
        return self._tapped.close()


@dataclass(frozen=True)
class Findings:
    """What all of a worker's envs have found, for it to take away."""

    inbox: Inbox = field(default_factory=Inbox)
    write_errors: list[Exception] = field(default_factory=list)
