"""Find the spaces of a run that simulators call, and the sessions that go with them."""

from dataclasses import dataclass, replace
from typing import Any

from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from asyncrl.actors import ForkServer
from asyncrl.config.specs import TrainingSpec
from asyncrl.data.joint import is_joint
from asyncrl.data.plain_spaces import read_spaces
from asyncrl.data.spaces import Spaces
from asyncrl.deploy.session import Session
from asyncrl.deploy.spec import SessionSpec, without_env
from asyncrl.envs.recipe import Factory
from asyncrl.envs.watch import WatchSpec
from asyncrl.errors import UsageError
from asyncrl.roles.connections import WorkerConnections
from asyncrl.roles.messages import ACTIONS, WorkerStats
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.rollouts.opening import start_envs
from asyncrl.runtime.placement import place_workers, worker_template
from asyncrl.runtime.system import Role
from asyncrl.stats.faults import FaultLog

_RUNNING_STATISTICS = (
    "a wrapper keeps running statistics in each env, which simulators that come and go can't "
    "share. Leave it out: the built-in algorithms normalise observations and rewards themselves."
)


@dataclass(frozen=True, kw_only=True)
class SessionTemplate:
    """The part of the clients' `SessionSpec` that is known before the spaces are."""

    wrappers: list[tuple[Factory, dict[str, Any]]]
    watch: WatchSpec
    replays_actions: bool

    @classmethod
    def of(cls, spec: TrainingSpec) -> "SessionTemplate":
        wrappers = [(wrapper, dict(arguments)) for wrapper, arguments in spec.recipe.wrappers]
        if any(wrapper in (NormalizeObservation, NormalizeReward) for wrapper, _ in wrappers):
            raise UsageError(_RUNNING_STATISTICS)
        return cls(
            wrappers=wrappers,
            watch=without_env(replace(spec.watch, declared=None), can_render=False),
            replays_actions=not spec.traits.on_policy,
        )

    def wrap(self, bare: Spaces) -> Spaces:
        """Return the spaces that the policy has, if clients have these."""
        if not self.wrappers:
            return bare
        spec = SessionSpec(bare=bare, spaces=None, wrappers=self.wrappers, watch=WatchSpec())
        return replace(_try_session(spec), bare=bare)

    def for_spaces(self, spaces: Spaces) -> SessionSpec:
        """Return the spec, given the run's spaces. Refuse those that would fail every client."""
        if is_joint(spaces.observation):
            raise UsageError(
                "the env has many agents, and simulators' agents all share one policy. Leave out "
                "env, and have the simulators declare one agent's spaces."
            )
        if spaces.has_statistics:
            raise UsageError(_RUNNING_STATISTICS)
        bare = spaces.bare or spaces
        spec = SessionSpec(
            bare=Spaces(bare.observation, bare.action, time_limit=bare.time_limit),
            spaces=spaces,
            wrappers=self.wrappers,
            watch=self.watch,
            explore=True,
            mask_key=spaces.mask_key,
            learns=True,
            replays_actions=self.replays_actions,
        )
        _try_session(spec)
        return spec


async def find_spaces(spec: TrainingSpec, saved: Spaces | None, forks: ForkServer) -> Spaces | None:
    """Return the spaces of a run with no envs of its own, unless a client is to declare them."""
    declared = spec.settings.simulators.spaces
    if declared:
        return SessionTemplate.of(spec).wrap(read_spaces(declared))
    if saved or spec.settings.env is None:
        return saved
    return await _build_one_env(spec, forks)


def _try_session(spec: SessionSpec) -> Spaces:
    session = Session(spec, on_fault=lambda fault: None)
    session.close()
    return session.spaces


async def _build_one_env(spec: TrainingSpec, forks: ForkServer) -> Spaces:
    """Build the env once, only to read its spaces."""
    faults = FaultLog()

    def log_faults(stats: WorkerStats) -> None:
        for fault in stats.faults:
            faults.add(fault)

    one = replace(
        spec,
        settings=spec.settings.model_copy(update={"envs": 1}),
        workers=int(spec.uses_processes),
        watch=WatchSpec(),
    )
    workers = place_workers(one, worker_template(one, seed=spec.seed))
    reports = WorkerReports(log_faults)
    idle = Role.serving("spaces", ACTIONS, WorkerConnections(range(1), lambda: None).attend)
    async with start_envs(
        one, workers, [idle], forks=forks, seed=spec.seed, reports=reports, assigned={}
    ):
        return Spaces.restore(await reports.described())
