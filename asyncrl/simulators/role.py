"""The role that answers simulators: to replay and the learner, it is one more inference server."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import anyio

from asyncrl.actors import Actor
from asyncrl.actors.descriptors import allow_descriptors
from asyncrl.concurrency import open_tasks
from asyncrl.data import AgentSpec, Policy
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.deploy.clients import Clients
from asyncrl.roles.messages import ROUNDS, UNROLLS, WEIGHTS, Described, Played, Resume, Round
from asyncrl.roles.weights import fetch_spaces
from asyncrl.simulators.episodes import Episodes, Tally
from asyncrl.simulators.listener import Listener
from asyncrl.simulators.messages import (
    CONTROL,
    FromSimulators,
    Progress,
    SimulatorSetup,
    ToSimulators,
    Trial,
)
from asyncrl.simulators.spaces import SessionTemplate
from asyncrl.simulators.training import TrainingStreams, TrainingStreamsSpec
from asyncrl.simulators.trials import TrialPlayer
from asyncrl.stats.faults import Fault
from asyncrl.wire import Link, LinkBroken, LinkClosed, Outbox, Switchboard

_REPORT_INTERVAL = 0.05
_LAST_REPORT_TIMEOUT = 1.0


@dataclass(frozen=True, kw_only=True)
class SimulatorsSpec:
    """All that the role is built from."""

    listener: Listener
    clients: int
    sessions: SessionTemplate
    policy: Callable[[AgentSpec], Policy]
    agent: AgentTemplate
    training: TrainingStreamsSpec
    silence: float
    """Seconds after which a client that says nothing is no longer waited for."""
    plays_rounds: bool
    """Whether the run has a `return` stop, and no envs of its own to confirm that on."""


async def run_simulators(spec: SimulatorsSpec, board: Switchboard, actor: Actor) -> None:
    """Answer the simulators that call `spec.listener`, until cancelled."""
    allow_descriptors(2 * spec.clients)
    with await board.connect(CONTROL) as control, spec.listener.socket() as listening:
        setup = await control.expect(SimulatorSetup)
        server = _SimulatorServer(spec, control)
        serve = partial(server.clients.serve, listening, spec.listener.credentials())
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(server.keep_reporting)
                if setup.needs_spaces:
                    tasks.start_soon(serve)
                spaces = await fetch_spaces(board)
                training, episodes = server.start(spaces, actor)
                if not setup.needs_spaces:  # Until now, callers have waited in the backlog.
                    tasks.start_soon(serve)
                tasks.start_soon(board.stay_linked, WEIGHTS, training.weights.follow)
                tasks.start_soon(board.stay_linked, UNROLLS, training.grants.feed_replay)
                tasks.start_soon(training.act_forever, actor)
                tasks.start_soon(episodes.trials.act_forever, actor)
                tasks.start_soon(episodes.watch_for_silence, spec.silence)
                if spec.plays_rounds:
                    tasks.start_soon(board.stay_linked, ROUNDS, partial(_play_rounds, episodes))
                await server.play_evaluations(episodes)
        finally:
            await server.report_last()


class _SimulatorServer:
    """Puts the role's parts together, and speaks for them to the main process."""

    def __init__(self, spec: SimulatorsSpec, control: Link[FromSimulators, ToSimulators]) -> None:
        self._spec = spec
        self._control = control
        self._outbox: Outbox[FromSimulators] = Outbox()
        self._tally = Tally()
        self._connected: int | None = None  # As last reported.
        self.clients = Clients(
            capacity=spec.clients, on_fault=self._add_fault, on_spaces=self._propose_spaces
        )

    def start(self, spaces: Spaces, actor: Actor) -> tuple[TrainingStreams, Episodes]:
        """Build the policy, and have it answer the clients."""
        spec = self._spec

        def make_policy(purpose: str) -> Policy:
            seed = derive_seed(spec.agent.seed, purpose, actor.incarnation)
            return spec.policy(replace(spec.agent, seed=seed).spec(spaces))

        tally = self._tally
        training = TrainingStreams(
            spec.training, make_policy("policy"), spaces.action, tally.counts
        )
        trials = TrialPlayer(
            partial(make_policy, "trials"),
            spaces.action,
            spec.training.batching,
            streams=spec.clients,
        )
        episodes = Episodes(training, trials, tally)
        self.clients.start(spec.sessions.for_spaces(spaces), episodes)
        return training, episodes

    async def play_evaluations(self, episodes: Episodes) -> None:
        """Play each trial that the main process asks for. A new one takes the place of the last."""

        async def play(trial: Trial) -> None:
            self._outbox.post(await episodes.play(trial))

        trial = await self._control.expect(Trial)
        while True:
            async with open_tasks() as tasks:
                tasks.start_soon(play, trial)
                trial = await self._control.expect(Trial)
                tasks.cancel_scope.cancel()

    async def keep_reporting(self) -> None:
        """Tell the main process what happens, until cancelled."""
        async with open_tasks() as tasks:
            tasks.start_soon(self._outbox.deliver, self._control)
            while True:
                await anyio.sleep(_REPORT_INTERVAL)
                has_news = self._tally or len(self.clients) != self._connected
                if has_news and not self._outbox.backlog:
                    self._connected = len(self.clients)
                    self._outbox.post(Progress(self._connected, *self._tally.take()))

    async def report_last(self) -> None:
        """Send what is left, even if the role has been cancelled."""
        with (
            anyio.move_on_after(_LAST_REPORT_TIMEOUT, shield=True),
            suppress(LinkBroken, LinkClosed),
        ):
            await self._control.send(Progress(0, *self._tally.take()))

    def _add_fault(self, fault: Fault) -> None:
        self._tally.faults.append(fault)

    def _propose_spaces(self, declared: Spaces) -> None:
        self._outbox.post(Described(self._spec.sessions.wrap(declared).describe()))


async def _play_rounds(episodes: Episodes, link: Link[Played, Round | Resume]) -> None:
    """Play the episodes that confirm a stop."""
    while True:
        request = await link.receive()
        if isinstance(request, Resume):
            continue
        trial = Trial(
            weights=request.weights,
            explore=request.explore,
            max_steps=request.max_steps,
            episodes=request.episodes,
            is_urgent=True,
        )
        result = await episodes.play(trial, counts_steps=True)
        scores = list(zip(result.returns, result.crashed, strict=True))
        returns = [value for value, crashed in scores if not crashed]
        await link.send(Played(returns, [value for value, crashed in scores if crashed]))
