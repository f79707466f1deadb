"""The messages of `serve`'s protocol: the greeting, and what clients send."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary

from asyncrl.data.plain_spaces import read_spaces
from asyncrl.data.spaces import NUMERIC, Space, Spaces, assemble, leaves
from asyncrl.data.trees import Path, Tree, follow, is_within
from asyncrl.deploy.connection import PROTOCOL
from asyncrl.envs.validation import BadValue, Copier, OptionalEntries
from asyncrl.errors import UsageError, suggest

_REQUEST_KEYS = frozenset(
    ("observation", "reward", "terminated", "truncated", "info", "action", "resumed")
)
_INTRODUCTION_KEYS = frozenset(("spaces", "real_time"))
_FLAGS = (None, False, True)
_LONGEST_NAME = 256
_FORMS = "a request is a map with the key 'observation', or else 'agents', 'spaces' or 'real_time'."

AgentName = str | int | None
"""What a client calls one of its agents. None is the only agent of a plain request."""


def greeting(spaces: Spaces | None, optional: Collection[str] = ()) -> dict[str, Any]:
    """Return the server's first message to a client, which doesn't ask for `optional` entries."""
    return {
        "protocol": PROTOCOL.version,
        "observation_space": spaces and str(_without(spaces.observation, optional)),
        "action_space": spaces and str(spaces.action),
    }


def _without(space: Space, names: Collection[str], path: Path = ()) -> Space:
    """Return `space` less those keys of its Dicts. A Tuple's places can't be left out."""
    if not (names and isinstance(space, Dict)):
        return space
    kept = [key for key in space if not is_within((*path, key), names)]
    return Dict([(key, _without(space[key], names, (*path, key))) for key in kept])


class Introduction(NamedTuple):
    """What a client says of itself."""

    spaces: Spaces | None
    is_real_time: bool


def parse_introduction(message: Any) -> Introduction | None:
    """Return the introduction in `message`, or None if it is not one. Raise `UsageError` if bad."""
    if not isinstance(message, dict) or _INTRODUCTION_KEYS.isdisjoint(message):
        return None
    _check_keys(message, _INTRODUCTION_KEYS, "an introduction")
    if message.get("real_time") not in _FLAGS:
        raise UsageError("real_time is true or false.")
    form = message.get("spaces")
    return Introduction(None if form is None else read_spaces(form), bool(message.get("real_time")))


def split_by_agent(message: Any) -> dict[AgentName, Any]:
    """Return each agent's part of a request, which is yet to be parsed."""
    if not (isinstance(message, dict) and "agents" in message):
        return {None: message}
    agents = message["agents"]
    if len(message) > 1 or not (isinstance(agents, dict) and agents):
        raise UsageError("'agents' stands alone, and is a map from each agent's name to a request.")
    for name in agents:
        if not (type(name) is int or (type(name) is str and len(name) <= _LONGEST_NAME)):
            raise UsageError(
                f"an agent's name is a whole number, or text of up to {_LONGEST_NAME} characters."
            )
    return agents


class Request(NamedTuple):
    """One agent's request. Its observation, reward and info are for a `Session` to check."""

    observation: Any
    reward: Any
    info: Any
    terminated: bool
    truncated: bool
    action: Tree | None
    """The action that was taken last, as a batch of one, if the client says."""
    resumed: bool
    """Whether the episode began on an earlier connection."""


class RequestParser:
    """Turns the maps that clients send into requests, for one pair of spaces."""

    def __init__(self, spaces: Spaces, optional: Collection[str] = ()) -> None:
        self._complete = OptionalEntries(spaces.observation, optional)
        self._decode_observation = _ArrayDecoder(spaces.observation)
        self._decode_action = _ArrayDecoder(spaces.action)
        self._copy_action = Copier(spaces.action)
        self._action_space = spaces.action

    def parse(self, message: Any) -> Request:
        """Return the request in `message`, or raise `UsageError` if it is not of that form."""
        if not (isinstance(message, dict) and "observation" in message):
            raise UsageError(_FORMS)
        _check_keys(message, _REQUEST_KEYS, "a request")
        get = message.get
        terminated, truncated, resumed = get("terminated"), get("truncated"), get("resumed")
        if terminated not in _FLAGS or truncated not in _FLAGS or resumed not in _FLAGS:
            raise UsageError("terminated, truncated and resumed are true or false.")
        action = get("action")
        return Request(
            observation=self._decode_observation(self._complete(message["observation"])),
            reward=get("reward"),
            info=get("info"),
            terminated=bool(terminated),
            truncated=bool(truncated),
            action=None if action is None else self._check_action(action),
            resumed=bool(resumed),
        )

    def _check_action(self, action: Any) -> Tree:
        refusal = UsageError(f"action is {action!r:.80}, which is not in {self._action_space}.")
        try:
            with np.errstate(over="ignore"):
                batch = self._copy_action(self._decode_action(action))
        except BadValue:
            raise refusal from None
        for path, leaf in leaves(self._action_space):
            values = follow(batch, path)
            if isinstance(leaf, Box | MultiBinary):
                low, high = (leaf.low, leaf.high) if isinstance(leaf, Box) else (0, 1)
                if not (np.isfinite(values) & (low <= values) & (values <= high)).all():
                    raise refusal
        return batch


def _check_keys(message: dict[Any, Any], known: frozenset[str], what: str) -> None:
    if not known.issuperset(message):
        key = next(key for key in message if key not in known)
        raise UsageError(f"unknown key {key!r:.80} in {what}. {suggest(str(key)[:80], known)}")


class _ArrayDecoder:
    """Turns each part of a value of `space` that is in the binary form into an array."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._leaves = leaves(space)
        first_path, _ = self._leaves[0]
        self._is_nested = bool(first_path)

    def __call__(self, value: Any) -> Any:
        if not self._is_nested:
            return _decode_array(value, self._space)
        try:
            parts = [_decode_array(follow(value, path), leaf) for path, leaf in self._leaves]
        except (LookupError, TypeError):
            return value  # Its check will say what is missing, unless `info` has it.
        return assemble(self._space, iter(parts))


def _decode_array(value: Any, space: Space) -> Any:
    """Return `value` as an array if it is in the binary form, and otherwise as it is."""
    if not (isinstance(value, bytes) and isinstance(space, NUMERIC)):
        return value
    try:
        return np.frombuffer(value, np.dtype(space.dtype).newbyteorder("<")).reshape(space.shape)
    except ValueError:
        raise UsageError(f"{len(value):,} bytes are not a value of {space}.") from None
