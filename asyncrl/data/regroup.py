"""Turn batches of joint rows into batches of agents' own streams, for one policy's learner."""

from typing import Any

import numpy as np

from asyncrl.data.joint import ROW, AgentGroup
from asyncrl.data.rows import STATE, Batch
from asyncrl.data.trees import Array, Tree, tree_get, tree_map

_OF_A_ROW = ("observation", "reward", "is_first", "is_last", "is_terminal")


class Regrouper:
    """Closes up the rows in which an agent has no turn.

    An action whose outcome lies beyond the end of an unroll is held until the env's next one.
    """

    def __init__(self, policy: str, agent_group: AgentGroup) -> None:
        self._policy = policy
        self._agent_group = agent_group
        self._held: dict[int, tuple[float, dict[str, Any]]] = {}  # With the row that must follow.

    def __call__(self, joint: Batch) -> Batch | None:
        """Shorter streams are padded with first rows, on which nothing is trained."""
        columns, present = self._columns(joint)
        numbers, streams = joint.observation[ROW], self._agent_group.streams(joint.streams)
        found, parts = [], []
        for (env, agent), stream in np.ndenumerate(streams):
            times = np.flatnonzero(present[:, env, agent])
            own = tree_get(columns, (times, env, agent))
            episode = np.cumsum(joint.is_first[:, env])
            own["is_first"] |= np.diff(episode[times], prepend=0) > 0
            expected, held = self._held.pop(int(stream), (None, None))
            if expected == numbers[0, env]:
                own = tree_map(lambda *rows: np.concatenate(rows), held, own)
            if (count := len(own["reward"])) and not (
                own["is_last"][-1] or present[-1, env, agent]
            ):
                began = episode[times[-1]] if len(times) else 0
                if began == episode[-1]:
                    self._held[int(stream)] = numbers[-1, env], tree_get(own, [count - 1])
            if not own["is_first"][1:].all():
                found.append(stream)
                parts.append(own)
        return _stack(np.array(found), parts, joint.env_steps) if parts else None

    def _columns(self, joint: Batch) -> tuple[dict[str, Tree], Array]:
        """Return everything as [T + 1, envs, agents, ...]. The last choice is a filler."""
        agents = self._agent_group.agents
        rows, present = self._agent_group.rows(joint.observation)
        actions = [joint.action[agent] for agent in agents]
        choices = {
            "action": tree_map(lambda *parts: np.stack(parts, 2), *actions),
            "extras": joint.extras[self._policy],
            "version": joint.version[..., None].repeat(len(agents), 2),
            "valid": joint.valid[..., None].repeat(len(agents), 2),
        }
        return rows | tree_map(lambda x: np.concatenate([x, x[-1:]]), choices), present


def _stack(streams: Array, parts: list[dict[str, Any]], env_steps: int) -> Batch:
    counts = np.array([len(part["reward"]) for part in parts])
    times = np.arange(counts.max())[:, None]
    index = np.cumsum(counts) - counts + np.minimum(times, counts - 1)
    columns = tree_map(lambda *pieces: np.concatenate(pieces)[index], *parts)
    rows = {name: columns.pop(name) for name in _OF_A_ROW}
    padding = times >= counts
    rows["is_first"] |= padding
    for name in ("reward", "is_last", "is_terminal"):
        rows[name][padding] = 0
    choices = tree_get(columns, slice(-1))
    choices["valid"] = choices["valid"] & ~rows["is_first"][1:]
    state = tree_get(choices["extras"].pop(STATE, ()), 0)
    return Batch(streams, state, **rows, **choices, env_steps=env_steps)
