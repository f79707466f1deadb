"""Turn joint rows into the agents' own streams, for one policy: as a batch, or for its replay."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from asyncrl.data.games import OWN
from asyncrl.data.joint import ROW, AgentGroup
from asyncrl.data.rows import ENV_STATE, NEXT_ENV_STATE, STATE, Batch, Unrolls
from asyncrl.data.trees import Array, Tree, tree_get, tree_map

_ROW_FIELDS = ("observation", "reward", "is_first", "is_last", "is_terminal")


class _HeldRow(NamedTuple):
    """An agent's last row of an unroll, whose action has had no outcome yet."""

    next_row_number: float
    """The `ROW` at which the env's next unroll must begin, or else rows were lost in between."""
    columns: dict[str, Tree]


class Regrouper:
    """Makes an ordinary batch for one policy, with a stream for each of its agents in each env.

    The joint rows in which an agent is not present are left out of its stream. An action whose
    outcome lies beyond the end of an unroll is held until the env's next one.
    """

    def __init__(self, policy: str, agent_group: AgentGroup, *, has_state: bool = False) -> None:
        self._policy = policy
        self._has_state = has_state
        self._agent_group = agent_group
        self._held: dict[int, _HeldRow] = {}  # By the agent's stream.

    def __call__(self, joint: Batch) -> Batch | None:
        """Return the policy's batch, or None if none of its agents completed a step.

        Shorter streams are padded with first rows, on which nothing is trained.
        """
        columns, present = _agent_columns(self._policy, self._agent_group, joint, self._has_state)
        valid = np.concatenate([joint.valid, joint.valid[-1:]])
        columns["valid"] = np.broadcast_to(valid[..., None], present.shape)
        row_numbers = joint.observation[ROW]
        streams = self._agent_group.streams(joint.streams)
        kept_streams = []
        sequences = []
        for (env, agent), stream in np.ndenumerate(streams):
            times = np.flatnonzero(present[:, env, agent])
            sequence = tree_get(columns, (times, env, agent))
            # The env may have begun another episode while the agent was absent.
            episode = np.cumsum(joint.is_first[:, env])
            sequence["is_first"] |= np.diff(episode[times], prepend=0) > 0

            held = self._held.pop(int(stream), None)
            if held is not None and held.next_row_number == row_numbers[0, env]:
                sequence = tree_map(lambda *rows: np.concatenate(rows), held.columns, sequence)

            # An agent that is present in the final joint row needs nothing held, because that
            # row opens the next unroll too.
            length = len(sequence["reward"])
            if length and not sequence["is_last"][-1] and not present[-1, env, agent]:
                last_episode = episode[times[-1]] if len(times) else 0
                if last_episode == episode[-1]:
                    last_row = tree_get(sequence, [length - 1])
                    self._held[int(stream)] = _HeldRow(row_numbers[-1, env], last_row)

            has_step = not sequence["is_first"][1:].all()
            if has_step:
                kept_streams.append(stream)
                sequences.append(sequence)
        if not sequences:
            return None
        return _stack(np.array(kept_streams), sequences, joint.env_steps)


class AgentUnroller:
    """Makes unrolls of each of one policy's agents, as long as its rows allow, for a buffer.

    An agent's newest row is held until its next, with which it makes the end of an unroll.
    """

    def __init__(self, policy: str, agent_group: AgentGroup, *, has_state: bool) -> None:
        self._policy = policy
        self._agent_group = agent_group
        self._has_state = has_state
        self._held: dict[int, dict[str, Tree]] = {}  # By the agent's stream.
        self._next_row_numbers: dict[int, float] = {}  # By env, as in `_HeldRow`.
        self._interrupted: set[int] = set()  # Agents' streams, since the rows that are held.

    def __call__(self, joint: Unrolls) -> Iterator[Unrolls]:
        """Take the next unroll of some envs, and yield unrolls of one stream each."""
        columns, present = _agent_columns(self._policy, self._agent_group, joint, self._has_state)
        row_numbers = joint.observation[ROW]
        streams = self._agent_group.streams(joint.streams)
        for env, env_stream in enumerate(joint.streams.tolist()):
            breaks = joint.is_first[
                :-1, env
            ].copy()  # The final row comes again in the next unroll.
            breaks[0] |= self._next_row_numbers.get(env_stream) != row_numbers[0, env]
            self._next_row_numbers[env_stream] = row_numbers[-1, env]
            episode = np.cumsum(breaks)
            for agent, stream in enumerate(streams[env].tolist()):
                times = np.flatnonzero(present[:-1, env, agent])
                if len(times):
                    rows = tree_get(columns, (times, env, agent))
                    rows["is_first"] |= np.diff(episode[times], prepend=0) > 0
                    rows["is_first"][0] |= stream in self._interrupted
                    self._interrupted.discard(stream)
                    yield from self._extend(stream, rows)
                if episode[-1] > (episode[times[-1]] if len(times) else 0):
                    self._interrupted.add(stream)

    def _extend(self, stream: int, rows: dict[str, Tree]) -> Iterator[Unrolls]:
        if stream in self._held:
            rows = tree_map(lambda *parts: np.concatenate(parts), self._held[stream], rows)
        self._held[stream] = tree_get(rows, slice(-1, None))
        if len(rows["reward"]) > 1:
            columns = tree_get(rows, (slice(None), None))
            fields = {name: columns.pop(name) for name in _ROW_FIELDS}
            decisions = tree_get(columns, slice(-1))
            state = tree_get(decisions["extras"].get(STATE, ()), 0)
            yield Unrolls(streams=np.array([stream]), state=state, **fields, **decisions)


def _agent_columns(
    policy: str, group: AgentGroup, joint: Unrolls, has_state: bool
) -> tuple[dict[str, Tree], Array]:
    """Return a group's columns and which agents are present, as [T + 1, envs, agents, ...].

    The final row has no action, so the one before it is repeated there as a filler. In self-play,
    an agent that an opponent plays counts as absent.
    """
    agents = group.agents
    rows, present = group.rows(joint.observation)
    actions = [joint.action[agent] for agent in agents]
    decisions = {
        "action": tree_map(lambda *leaves: np.stack(leaves, 2), *actions),
        "extras": joint.extras[policy],
        "version": joint.version[..., None].repeat(len(agents), 2),
    }
    columns = rows | tree_map(_with_filler, decisions)
    if has_state:
        state = joint.observation["state"][:, :, None]
        columns["extras"][ENV_STATE] = np.broadcast_to(state, (*present.shape, state.shape[-1]))
    if OWN in joint.extras:  # If the filler is wrong, that row opens an episode, and is of no use.
        present = present & _with_filler(joint.extras[OWN])[..., group.indices]
    return columns, present


def _with_filler(column: Array) -> Array:
    return np.concatenate([column, column[-1:]])


def _stack(streams: Array, sequences: list[dict[str, Any]], env_steps: int) -> Batch:
    """Put sequences of rows side by side as a batch, padded to the length of the longest."""
    counts = np.array([len(sequence["reward"]) for sequence in sequences])
    times = np.arange(counts.max())[:, None]
    # Where each cell, [T + 1, B], lies in the joined sequences. Padding repeats the last row.
    index = np.cumsum(counts) - counts + np.minimum(times, counts - 1)
    columns = tree_map(lambda *pieces: np.concatenate(pieces)[index], *sequences)
    rows = {name: columns.pop(name) for name in _ROW_FIELDS}
    padding = times >= counts
    rows["is_first"] |= padding
    for name in ("reward", "is_last", "is_terminal"):
        rows[name][padding] = 0
    decisions = tree_get(columns, slice(-1))
    if ENV_STATE in columns["extras"]:
        decisions["extras"][NEXT_ENV_STATE] = columns["extras"][ENV_STATE][1:]
    decisions["valid"] = decisions["valid"] & ~rows["is_first"][1:]
    state = tree_get(decisions["extras"].pop(STATE, ()), 0)
    return Batch(streams=streams, state=state, **rows, **decisions, env_steps=env_steps)
