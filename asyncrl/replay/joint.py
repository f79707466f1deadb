"""The off-policy experience source for many agents, which has a buffer for each policy."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from asyncrl.data.games import finished_games, sides_of
from asyncrl.data.joint import agent_groups
from asyncrl.data.regroup import AgentUnroller
from asyncrl.data.rows import STATE, Unrolls
from asyncrl.data.samples import PolicySamples, Samples
from asyncrl.data.spaces import Spaces
from asyncrl.replay.archive import ChunkStore
from asyncrl.replay.buffer_source import BufferSource
from asyncrl.replay.source import AnyBatch, ExperienceSource, Feedback, LearnerBatch, SourceTraits


@dataclass(frozen=True)
class PolicyReplay:
    """What one policy's part of replay is built from."""

    make_source: Callable[[], ExperienceSource[Any]]
    has_state: bool
    """Its `model.critic_state`."""


class JointSource(ExperienceSource[Unrolls]):
    """Sorts joint rows among a `BufferSource` for each policy that learns.

    Each keeps to its own train ratio, in steps of its own agents, and the envs wait for any that is
    behind. A policy is built from its entry in `own`, or else from `usual`.
    """

    def __init__(
        self, traits: SourceTraits, usual: PolicyReplay, own: Mapping[str, PolicyReplay]
    ) -> None:
        super().__init__(traits)
        self._usual = usual
        self._own = own
        self._sources: dict[str, BufferSource] = {}
        self._unrollers: dict[str, AgentUnroller] = {}
        self._games: list[tuple[int, float]] = []
        self._env_steps = 0
        # The learner takes batches in order, so its total of rows says whose it has trained on.
        self._handed_out: deque[tuple[str, int]] = deque()
        self._trained: Counter[str] = Counter()
        self._total_trained = 0

    async def open(
        self, spaces: Spaces, env_steps: int, saved: dict[str, Any] | None, store: ChunkStore | None
    ) -> list[str]:
        assert spaces.policy_map is not None
        self._sides = sides_of(spaces)
        self._env_steps = env_steps
        problems = []
        for name, group in agent_groups(spaces).items():
            if not spaces.policy_map.learns(name):
                continue
            replay = self._own.get(name, self._usual)
            source = replay.make_source()
            assert isinstance(source, BufferSource)
            source.utilisation = self.utilisation
            self._sources[name] = source
            self._unrollers[name] = AgentUnroller(name, group, has_state=replay.has_state)
            own = _saved_of(name, saved) if saved and store else None
            self._trained[name] = own["trained"] if own else 0
            problems += await source.open(group.spaces, env_steps, own, store)
        # A policy that is frozen for now may be thawed, and so keeps its rows.
        self._saved = saved or {"policies": {}, "buffers": {}}
        return problems

    def grant(self) -> tuple[list[int], int]:
        if all(source.envs_may_step for source in self._sources.values()):
            return self.waiting.take(), 0
        return [], 0

    def add(self, experience: Unrolls, sender: Hashable) -> None:
        self._env_steps += int(experience.stepped.sum())
        self._games += finished_games(experience, self._sides)
        for name, source in self._sources.items():
            for unrolls in self._unrollers[name](experience):
                source.add(_as_stored(unrolls, source), sender=self)  # Its breaks are marked.

    def add_evaluation(self, unrolls: Unrolls, sender: Hashable) -> None:
        for name, source in self._sources.items():
            for own in self._unrollers[name](unrolls):
                source.add_evaluation(_as_stored(own, source), sender=self)

    def feedback(self, feedback: Feedback) -> None:
        if feedback.is_new_learner:
            self._handed_out.clear()
            self._total_trained = feedback.trained_steps
        while self._handed_out and self._total_trained < feedback.trained_steps:
            name, rows = self._handed_out.popleft()
            self._trained[name] += rows
            self._total_trained += rows
        count = len(self._sources)
        for index, (name, source) in enumerate(self._sources.items()):
            priorities = [
                (keys // count, values)
                for keys, values in feedback.priorities
                if keys[0] % count == index
            ]
            source.feedback(
                replace(feedback, trained_steps=self._trained[name], priorities=priorities)
            )

    def next_batches(self) -> list[LearnerBatch]:
        batches = []
        for index, (name, source) in enumerate(self._sources.items()):
            for batch in source.next_batches():
                assert batch.keys is not None
                self._handed_out.append((name, batch.counts["trained_steps"]))
                samples = self._for_policy(name, batch.batch, self._games)
                self._games = []
                keys = batch.keys * len(self._sources) + index  # So they say whose they are.
                batches.append(replace(batch, batch=samples, keys=keys))
        return batches

    def report_batches(self) -> dict[str, list[AnyBatch]]:
        by_prefix: dict[str, list[AnyBatch]] = {}
        for name, source in self._sources.items():
            for prefix, batches in source.report_batches().items():
                own = [self._for_policy(name, batch, []) for batch in batches]
                by_prefix.setdefault(prefix, []).extend(own)
        return by_prefix

    async def save(self) -> dict[str, Any] | None:
        policies, buffers = dict(self._saved["policies"]), dict(self._saved["buffers"])
        for name, source in self._sources.items():
            own = await source.save()
            if own is None:
                return None
            policies[name] = {"limiter": own["limiter"], "trained": self._trained[name]}
            buffers |= {f"{name}/{key}": buffer for key, buffer in own["buffers"].items()}
        return {"policies": policies, "buffers": buffers}

    def _for_policy(
        self, name: str, samples: AnyBatch, games: list[tuple[int, float]]
    ) -> PolicySamples:
        """Label a batch. Schedules go by the env's steps, and not by its agents'."""
        assert isinstance(samples, Samples)
        return PolicySamples(name, replace(samples, env_steps=self._env_steps), games)


def _as_stored(unrolls: Unrolls, source: BufferSource) -> Unrolls:
    """Leave the memory out of unrolls, unless `source` wants it."""
    if source.traits.keeps_states:
        return unrolls
    return replace(unrolls, extras={k: v for k, v in unrolls.extras.items() if k != STATE})


def _saved_of(name: str, saved: dict[str, Any]) -> dict[str, Any] | None:
    """Return one policy's part of what `JointSource.save` returned, as its own source had it."""
    if name not in saved["policies"]:
        return None
    prefix = f"{name}/"
    buffers = {
        k.removeprefix(prefix): v for k, v in saved["buffers"].items() if k.startswith(prefix)
    }
    return dict(saved["policies"][name]) | {"buffers": buffers}


def build_source(
    usual: PolicyReplay, own: Mapping[str, PolicyReplay], spaces: Spaces
) -> ExperienceSource[Any]:
    """Return the `usual` source; or if that is a buffer and there are many agents, one of each."""
    source = usual.make_source()
    if spaces.policy_map and isinstance(source, BufferSource):
        return JointSource(source.traits, usual, own)
    return source
