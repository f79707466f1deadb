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
    """Says what is monitored and recorded of each env.

    With `declared` None, envs have no journal, and so pay nothing for one.
    """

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
        """Return `env` within a monitor if there is a `journal`, and a recorder if one is set.

        Many agents are monitored one by one, and recorded jointly.
        """
        if journal and isinstance(env, JointEnv):
            env.env = Monitor(env.env, journal, self.switches)
        elif journal:
            env = Monitor(env, journal, self.switches)
        return Recorder(env, self.record, index, journal, on_error) if self.record else env


class Watched(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A Gymnasium wrapper of `env`, whose calls go through the `proxy` that `attach` returned.

    Gymnasium's tools accept only its own kind of wrapper.
    """

    def __init__(self, env: Any, proxy: Any, journal: Journal) -> None:
        super().__init__(env)
        self.journal = journal
        self._proxy = proxy

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        return self._proxy.reset(*arguments, **keywords)

    def step(self, action: Any) -> Any:
        return self._proxy.step(action)

    def close(self) -> Any:
        return self._proxy.close()


@dataclass(frozen=True)
class Findings:
    """What the monitors and recorders of a worker's envs have gathered, for it to report."""

    inbox: Inbox = field(default_factory=Inbox)
    write_errors: list[Exception] = field(default_factory=list)
