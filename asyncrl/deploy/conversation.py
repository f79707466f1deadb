"""One client's side of `serve`'s protocol: each of its requests is checked, and gets one reply."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncrl.data.plain_spaces import find_difference
from asyncrl.data.spaces import leaves
from asyncrl.data.trees import Array, follow, is_within, tree_leaves
from asyncrl.deploy.messages import Action, Pending, StepResult
from asyncrl.deploy.requests import (
    AgentName,
    Introduction,
    Request,
    RequestParser,
    parse_introduction,
    split_by_agent,
)
from asyncrl.deploy.streams import Stream, StreamPool
from asyncrl.errors import UsageError


class OtherSpaces(Exception):
    """A client has declared other spaces than the run's. The text says how they differ."""


class Conversation:
    """Follows the episodes of one client's agents, each on a stream of `pool`.

    `reply` sends the client a message. `guard(work, *arguments)` calls `work` in such a way that
    an error in it costs only this client its connection.
    """

    def __init__(
        self,
        number: int,
        pool: StreamPool,
        parser: RequestParser,
        *,
        reply: Callable[[dict[str, Any]], None],
        guard: Callable[..., None],
    ) -> None:
        self._number = number
        self._pool = pool
        self._parser = parser
        self._reply = reply
        self._guard = guard
        self._is_real_time = False
        self._playing: dict[AgentName, Stream] = {}
        self._idle = [pool.open(number)]  # For the agents that begin in the next request.
        self._answers: dict[AgentName, dict[str, Any]] = {}
        self._unanswered = 0
        self._is_closed = False

    def take(self, message: Any) -> None:
        """Begin to answer a message. One that is bad gets an error, and changes nothing."""
        stream = self._playing.get(None)
        if stream and not self._idle and type(message) is dict and "observation" in message:
            self._take_next_step(stream, message)
        else:
            self._take_any(message)

    def close(self) -> None:
        """Give up the streams. One that awaits an action is kept until that has come."""
        self._is_closed = True
        for stream in [*self._playing.values(), *self._idle]:
            if not stream.awaits_action:
                self._pool.release(stream)

    def _take_next_step(self, stream: Stream, message: dict[Any, Any]) -> None:
        """Take the usual request, in which a lone agent goes on. No stream changes hands."""
        try:
            request = self._parser.parse(message)
            result = self._check_values(stream, request)
        except UsageError as error:
            self._reply({"error": str(error)})
            return
        self._observe(None, stream, request, result)

    def _take_any(self, message: Any) -> None:
        try:
            introduction = parse_introduction(message)
            if introduction:
                self._introduce(introduction)
                return
            checked = self._check(split_by_agent(message))
        except UsageError as error:
            self._release_idle()
            self._reply({"error": str(error)})
            return
        self._answers = {}
        self._unanswered = len(checked)
        # All take their streams first, as one whose episode ends at once would be idle again.
        for name, stream, _, _ in checked:
            if name not in self._playing:
                self._idle.remove(stream)
                self._playing[name] = stream
        self._release_idle()
        for name, stream, request, result in checked:
            if self._is_closed:
                return
            self._observe(name, stream, request, result)

    def _introduce(self, introduction: Introduction) -> None:
        spec = self._pool.spec
        if introduction.spaces:
            paths = (path for path, _ in leaves(spec.bare.observation))
            optional = {path for path in paths if is_within(path, spec.optional_entries)}
            difference = find_difference(introduction.spaces, spec.bare, optional)
            if difference:
                raise OtherSpaces(difference)
        self._is_real_time = introduction.is_real_time
        self._reply({})

    def _check(
        self, parts: dict[AgentName, Any]
    ) -> list[tuple[AgentName, Stream, Request, StepResult | None]]:
        """Find each agent's stream, and check its values. A result of None is to be ignored."""
        newcomers = [name for name in parts if name not in self._playing]
        missing = len(newcomers) - len(self._idle)
        if missing > self._pool.free:
            raise UsageError(
                f"all {self._pool.capacity:,} places are taken. Each agent has one until its "
                "episode ends. End some, or raise the server's setting clients."
            )
        self._idle += [self._pool.open(self._number) for _ in range(missing)]
        new_streams = iter(self._idle)
        checked = []
        for name, part in parts.items():
            stream = self._playing.get(name) or next(new_streams)
            try:
                request = self._parser.parse(part)
                checked.append((name, stream, request, self._check_values(stream, request)))
            except UsageError as error:
                if name is None:
                    raise
                raise UsageError(f"agent {name!r}: {error}") from None
        return checked

    def _check_values(self, stream: Stream, request: Request) -> StepResult | None:
        session = stream.session
        has_ended = request.terminated or request.truncated
        if request.resumed and has_ended and not session.is_in_episode:
            return None  # All the rest of that episode was lost with the connection.
        if request.action is not None:
            session.check_override()
        return session.check(
            request.observation,
            request.reward,
            request.info,
            state=request.observation,
            terminated=request.terminated,
            truncated=request.truncated,
        )

    def _observe(
        self, name: AgentName, stream: Stream, request: Request, result: StepResult | None
    ) -> None:
        if result is None:
            self._end_episode(name)
            return
        stream.is_real_time = self._is_real_time
        stream.taken = None
        if stream.session.is_in_episode:
            stream.episode_return += result.reward
            if request.action is not None and _differs(request.action, stream.given):
                stream.taken = request.action
        else:
            stream.episode_return = 0.0
            stream.is_whole = not request.resumed
        self._pass_on(name, stream, stream.session.observe(result))

    def _pass_on(self, name: AgentName, stream: Stream, pending: Pending) -> None:
        """Give an observation to the responder, or an action to the client."""
        if isinstance(pending, Action):
            stream.given = pending.value
            self._answer(name, {"action": pending.value})
        else:
            stream.awaits_action = True
            on_action = partial(self._on_action, name, stream, pending.is_last)
            self._pool.responder.request(stream, pending, on_action)

    def _on_action(
        self,
        name: AgentName,
        stream: Stream,
        is_last: bool,
        action: Any,
        events: dict[str, Array],
        row: int,
    ) -> None:
        stream.awaits_action = False
        if self._is_closed:
            self._pool.release(stream)
        elif is_last:
            self._guard(self._end_episode, name)
        else:
            self._guard(self._apply_action, name, stream, action, events, row)

    def _apply_action(
        self, name: AgentName, stream: Stream, action: Any, events: dict[str, Array], row: int
    ) -> None:
        self._pass_on(name, stream, stream.session.apply_action(action, events, row))

    def _end_episode(self, name: AgentName) -> None:
        self._idle.append(self._playing.pop(name))
        self._answer(name, {})

    def _answer(self, name: AgentName, answer: dict[str, Any]) -> None:
        """Add one agent's answer to the reply, and send that once it is whole."""
        if name is None:
            self._reply(answer)
            return
        self._answers[name] = answer
        self._unanswered -= 1
        if not self._unanswered:
            self._reply({"agents": self._answers})

    def _release_idle(self) -> None:
        """Give up the streams that no agent has, but keep the client at least one."""
        while len(self._idle) > (0 if self._playing else 1):
            self._pool.release(self._idle.pop())


def _differs(taken: Any, given: Any) -> bool:
    """Say whether a batch of one action holds another than `given`."""
    # A wrapper may have given more digits than the action space, and so `taken`, can hold.
    return any(
        not np.array_equal(column[0], np.asarray(follow(given, path), column.dtype))
        for path, column in tree_leaves(taken)
    )
