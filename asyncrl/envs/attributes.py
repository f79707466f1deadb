"""Read and set the attributes of an env under any wrappers, and call its methods."""

import copy
import inspect
from typing import Any, Literal

import numpy as np

from asyncrl.data import goals
from asyncrl.data.trees import as_array
from asyncrl.envs import wrapper_statistics as statistics
from asyncrl.envs.goals import judge_goals
from asyncrl.envs.proxy_wrappers import layers_of
from asyncrl.errors import UsageError, suggest
from asyncrl.wire import message


@message
class Query:
    """A request to get, set or call an attribute of the envs from index `start` up to `stop`.

    To `set`, `arguments` are a value for each of them. To `restore` is to set again in a rebuilt
    env, which may not have the attribute until its first reset.
    """

    verb: Literal["get", "set", "restore", "call"]
    name: str
    start: int
    stop: int
    arguments: list[Any]
    keywords: dict[str, Any]

    def narrow(self, indices: range) -> "Query | None":
        """Return the part of this that concerns `indices`, if there is one."""
        start = max(self.start, indices.start)
        stop = min(self.stop, indices.stop)
        if start >= stop:
            return None
        arguments = self.arguments
        if self.verb == "set":
            arguments = arguments[start - self.start : stop - self.start]
        return Query(self.verb, self.name, start, stop, arguments, self.keywords)


def ask_env(env: Any, query: Query) -> Any:
    """Carry out a query on one env, and return its answer. An async method's is awaitable."""
    if query.name == statistics.ATTRIBUTE:
        return _ask_statistics(env, query)
    if query.name == goals.METHOD:
        return judge_goals(env, *query.arguments)
    holder = _holder(env, query)
    arguments = copy.deepcopy(query.arguments)
    if query.verb == "get":
        return getattr(holder, query.name)
    if query.verb == "call":
        return getattr(holder, query.name)(*arguments, **copy.deepcopy(query.keywords))
    setattr(holder, query.name, *arguments)
    return None


def ask_vector(env: Any, query: Query) -> list[Any]:
    """Carry out a query on a vector env, and return an answer for each sub-env.

    Gymnasium's own vector envs hold sub-envs. In any other, an array with an entry for each sub-env
    is split among them, and every other value is common to all.
    """
    count = query.stop - query.start
    base = getattr(env, "unwrapped", env)
    if query.name in (statistics.ATTRIBUTE, goals.METHOD):
        return [ask_env(env, query)] * count
    is_setting = query.verb in ("set", "restore")
    belongs_to_wrapper = not hasattr(base, query.name) and any(
        hasattr(layer, query.name) for layer in layers_of(env)
    )
    if hasattr(base, "envs") and not belongs_to_wrapper:
        indices = range(query.start, query.stop)
        values = [[value] for value in query.arguments] if is_setting else [query.arguments] * count
        return [
            ask_env(
                sub_env, Query(query.verb, query.name, index, index + 1, arguments, query.keywords)
            )
            for sub_env, index, arguments in zip(base.envs, indices, values, strict=True)
        ]
    if hasattr(base, "set_attr") and hasattr(base, "call") and not belongs_to_wrapper:
        if is_setting:
            base.set_attr(query.name, copy.deepcopy(query.arguments))
            return [None] * count
        return list(base.call(query.name, *query.arguments, **query.keywords))
    if is_setting:
        _set_column(_holder(env, query), query.name, copy.deepcopy(query.arguments))
        return [None] * count
    answer = ask_env(env, query)
    return list(as_array(answer).copy()) if _is_column(answer, count) else [answer] * count


def _ask_statistics(env: Any, query: Query) -> statistics.Statistics | None:
    """Get or set the wrappers' running statistics, which are queried like an attribute."""
    if query.verb == "get":
        return statistics.read_statistics(env)
    statistics.load_statistics(env, query.arguments[0])
    return None


def _set_column(holder: Any, name: str, values: list[Any]) -> None:
    """Set a vector env's attribute from a value for each sub-env, as an array or as one value."""
    old: Any = getattr(holder, name, None)
    if _is_column(old, len(values)):
        column = np.array(values)
        setattr(holder, name, old.new_tensor(column) if hasattr(old, "new_tensor") else column)
    elif all(np.array_equal(value, values[0]) for value in values):
        setattr(holder, name, values[0])
    else:
        raise UsageError(f"'{name}' is one value for the whole vector env, so give it just one.")


def _is_column(value: Any, count: int) -> bool:
    """Say whether `value` is an array with an entry for each sub-env. A space is not."""
    return tuple(getattr(value, "shape", ()))[:1] == (count,) and not hasattr(value, "sample")


def _holder(env: Any, query: Query) -> Any:
    """Return the outermost layer that has the attribute, as Gymnasium would."""
    layers = list(layers_of(env))
    missing = object()
    for layer in layers:  # PettingZoo's wrappers seem to have whatever lies within them.
        if inspect.getattr_static(layer, query.name, missing) is not missing:
            return layer
    for layer in reversed(layers):
        if hasattr(layer, query.name):
            return layer
    if query.verb == "restore":
        return layers[-1]
    known = [name for layer in layers for name in dir(layer) if not name.startswith("_")]
    kind = type(layers[-1]).__name__
    raise UsageError(f"{kind} has no attribute '{query.name}'. {suggest(query.name, known)}")
