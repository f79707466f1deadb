"""The main process's end of the role that answers simulators: it starts that, and listens to it."""

from dataclasses import replace
from functools import partial
from statistics import fmean

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.config.cluster_schema import MAX_ENVS
from asyncrl.config.specs import TrainingSpec
from asyncrl.data.scores import Score, counted_returns
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.errors import RunFailed
from asyncrl.roles.batching import Batching
from asyncrl.roles.coordinator import Coordinator
from asyncrl.roles.messages import Described
from asyncrl.rollouts.evaluator import Scores
from asyncrl.runtime.outages import OutageWatch
from asyncrl.runtime.system import Role
from asyncrl.simulators.listener import Listener
from asyncrl.simulators.messages import (
    CONTROL,
    OVERRIDDEN_STEPS,
    SIMULATORS,
    UNUSED_STEPS,
    FromSimulators,
    Progress,
    SimulatorSetup,
    ToSimulators,
    Trial,
    TrialResult,
)
from asyncrl.simulators.role import SimulatorsSpec, run_simulators
from asyncrl.simulators.spaces import SessionTemplate
from asyncrl.simulators.training import TrainingStreamsSpec
from asyncrl.stats.metrics import SUCCESS_RATE
from asyncrl.wire import Link, Outbox

_AS_WORKER = -2  # The number under which the simulators' steps are counted.


class SimulatorControl:
    """Counts what simulators do among a run's metrics, and has them play its evaluations.

    `seed` is the one that this invocation of the run acts with.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        listener: Listener,
        *,
        coordinator: Coordinator,
        outages: OutageWatch,
        seed: int,
    ) -> None:
        self._spec = spec
        self._listener = listener
        self._coordinator = coordinator
        self._outages = outages
        self._seed = seed
        self._steps = 0
        self._role: Outbox[ToSimulators] = Outbox()
        self._trial: Trial | None = None  # Until it has been answered.
        self._trials = 0
        self._result = TrialResult(0)
        self._bell = Bell()
        for name in (UNUSED_STEPS, OVERRIDDEN_STEPS):
            coordinator.metrics.add_counter(name)
        coordinator.metrics.set_results({SIMULATORS: 0})

    def roles(self) -> list[Role]:
        """Return the roles that simulators add to a run.

        The one that answers has a process of its own, so that no request waits for the learner's
        thread to let go of the GIL.
        """
        spec = self._spec
        settings = spec.settings
        has_guests = settings.listen or settings.launcher  # Theirs follow the run's own streams.
        own = SimulatorsSpec(
            listener=self._listener,
            clients=settings.simulators.clients,
            sessions=SessionTemplate.of(spec),
            policy=spec.policy.value,
            agent=replace(spec.agent(derive_seed(self._seed, "simulators")), device="cpu"),
            training=TrainingStreamsSpec(
                first_stream=MAX_ENVS if has_guests else settings.envs + settings.eval_envs,
                traits=spec.traits,
                batching=Batching(**settings.inference.model_dump(exclude={"place"})),
            ),
            silence=settings.faults.timeouts["step"],
            plays_rounds=self._coordinator.rule.return_target is not None and not settings.envs,
        )
        is_here = settings.workers == 0 or settings.inference.place == "main"
        return [
            Role.serving("simulator control", CONTROL, self._attend),
            Role(
                "simulators", partial(run_simulators, own), place="main" if is_here else "process"
            ),
        ]

    async def evaluate(self, weights: dict[str, Array]) -> Scores:
        """Have the next `eval.episodes` that begin played by `weights`.

        Once the run has stopped, nobody who is not there is waited for.
        """
        settings = self._spec.settings.eval
        self._trials += 1
        self._trial = Trial(
            weights,
            explore=settings.explore,
            max_steps=settings.max_steps,
            episodes=settings.episodes,
            is_urgent=self._coordinator.reason is not None,
            number=self._trials,
        )
        self._role.post(self._trial)
        await self._bell.until(lambda: self._trial is None)
        if len(self._result.returns) < settings.episodes:
            raise RunFailed(
                "no new episodes begin: the simulators have all gone, or theirs far outlast "
                "eval.max_steps"
            )
        return as_scores(self._result)

    async def _attend(self, link: Link[ToSimulators, FromSimulators]) -> None:
        """Serve one incarnation of the role."""
        coordinator = self._coordinator
        self._role = Outbox()
        self._role.post(
            SimulatorSetup(coordinator.spaces is None and self._spec.settings.env is None)
        )
        if self._trial:
            self._role.post(self._trial)
        async with open_tasks() as tasks:
            tasks.start_soon(self._role.deliver, link)
            while True:
                match await link.receive():
                    case Described(spaces):
                        coordinator.add_spaces(Spaces.restore(spaces))
                    case Progress() as progress:
                        self._count(progress)
                    case TrialResult() as result if result.number == self._trials:
                        self._result = result
                        self._trial = None
                        self._bell.ring()

    def _count(self, progress: Progress) -> None:
        coordinator = self._coordinator
        if coordinator.reason is None:  # The last row is to show who was there at the end.
            coordinator.metrics.set_results({SIMULATORS: progress.connected})
        if progress.connected:  # While any is there, the run's own envs may all be down.
            self._outages.add_guest(_AS_WORKER, progress.connected)
        else:
            self._outages.remove_guest(_AS_WORKER)
        self._steps += progress.steps
        coordinator.take_stats(replace(progress.stats, worker=_AS_WORKER, step_calls=self._steps))


def as_scores(result: TrialResult) -> Scores:
    """Return a trial's result as an evaluation's. Raise `RunFailed` if no episode was finished."""
    if all(result.crashed):
        raise RunFailed(
            "a simulator vanished or fell silent in every episode, so there is no score"
        )
    episodes = zip(result.returns, result.lengths, result.crashed, strict=True)
    scores = [Score(0, value, length, crashed=crashed) for value, length, crashed in episodes]
    statistics = {}
    if any(success is not None for success in result.successes):
        statistics[SUCCESS_RATE] = fmean(success or 0.0 for success in result.successes)
    return Scores(
        returns=counted_returns(scores),
        lengths=result.lengths,
        statistics=statistics,
        crashed=sum(result.crashed),
    )
