"""Have an env say what its steps would have paid for other goals, by its `compute_reward`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from asyncrl.data.goals import SUCCESS, GoalAnswer, GoalQuery
from asyncrl.data.trees import Array, Tree, as_array, tree_get, tree_map
from asyncrl.envs.proxy_wrappers import layers_of
from asyncrl.stats.faults import Fault
from asyncrl.wire import decode

REWARD = "compute_reward"
_ROWS_COMPARED = 4

GoalFunction = Callable[[Tree, Tree, Any], Any]


def find_goal_function(env: Any, name: str) -> GoalFunction | None:
    """Return the outermost layer's method of that name; or in a vector env, a sub-env's."""
    layers = list(layers_of(env))
    for sub_env in getattr(layers[-1], "envs", ())[:1]:
        layers += layers_of(sub_env)
    methods = (getattr(layer, name, None) for layer in layers)
    return next(filter(callable, methods), None)


def judge_goals(env: Any, query: GoalQuery) -> GoalAnswer:
    """Answer a query of hindsight replay."""
    compute_reward = find_goal_function(env, REWARD)
    if compute_reward is None:
        return GoalAnswer(f"the env has no method {REWARD}(achieved_goal, desired_goal, info).")
    compute_terminated = find_goal_function(env, "compute_terminated")
    decoded = {data: decode(data) for data in set(query.infos)}
    infos = np.fromiter((decoded[data] for data in query.infos), object, len(query.infos))

    def by_both_goals(function: GoalFunction) -> Array:
        goals = query.old_goal, query.new_goal
        return np.stack([_apply(function, query.achieved, goal, infos) for goal in goals])

    try:
        reward = by_both_goals(compute_reward)
        if not np.isfinite(reward).all():
            return GoalAnswer(f"{REWARD} returned a number that is NaN or infinite.")
        return GoalAnswer(
            reward=reward,
            terminated=by_both_goals(compute_terminated) != 0 if compute_terminated else None,
            ended_in_success=_successes(compute_reward, query, infos, reward[0]),
        )
    except Exception as error:
        return GoalAnswer(str(Fault.of(f"the env's {REWARD} or compute_terminated", error)))


def _successes(function: GoalFunction, query: GoalQuery, infos: Array, reward: Array) -> Array:
    """Say which steps ended in success: by their `info`, or by paying what an exact hit does."""
    successes = np.zeros(len(infos), bool)
    [ended] = query.is_terminal.nonzero()
    if len(ended):
        achieved = tree_get(query.achieved, ended)
        successes[ended] = reward[ended] >= _apply(function, achieved, achieved, infos[ended])
    for row in ended.tolist():
        if isinstance(infos[row], Mapping) and SUCCESS in infos[row]:
            successes[row] = np.all(infos[row][SUCCESS])
    return successes


def _apply(function: GoalFunction, achieved: Tree, goal: Tree, infos: Array) -> Array:
    """Return a number for each row: from one call if `function` takes batches, or else one each."""

    def call(rows: int | slice) -> Array:
        copies = tree_map(lambda x: x[rows].copy(), (achieved, goal))  # It may write to them.
        return as_array(function(copies[0], copies[1], infos[rows]))

    def of_row(row: int) -> float:
        return float(call(row).item())

    count = len(infos)
    try:
        batch = call(slice(None)).astype(np.float64).reshape(count)
    except Exception:
        return np.array([of_row(row) for row in range(count)])
    # Written for one goal, it may take a batch by accident, as by comparing first entries.
    with suppress(Exception):  # It may take nothing but batches.
        rows = np.linspace(0, count - 1, _ROWS_COMPARED).astype(int)
        if not np.allclose(batch[rows], [of_row(row) for row in rows], rtol=1e-4, atol=0):
            return np.array([of_row(row) for row in range(count)])
    return batch
