"""Carry the result of a user's code back from where it ran, as plain data or an error's text."""

from collections.abc import Awaitable, Callable
from typing import Any, Self

from asyncrl.envs.attributes import Query
from asyncrl.errors import CallFailed, UsageError
from asyncrl.stats.faults import Fault
from asyncrl.wire import Link, WireError, decode, encode, message

_PLAIN = "numbers, text, bytes, arrays, episodes, and lists, tuples and dicts of them"


@message
class Answer:
    """The reply to a request: a value, or else the text of an error."""

    value: Any
    error: str | None = None
    is_misuse: bool = False
    """Whether the error is the caller's mistake, to be raised as a `UsageError`."""

    @classmethod
    def of_error(cls, who: str, error: BaseException) -> Self:
        """Return an answer that says that `who` raised `error`, with its traceback."""
        return cls(None, str(Fault.of(who, error)))

    def unwrap(self) -> Any:
        """Return the value, or raise the error."""
        if self.error is None:
            return self.value
        if self.is_misuse:
            raise UsageError(self.error)
        raise CallFailed(self.error)


async def send_answer(link: Link[Answer, object], answer: Answer, who: str) -> None:
    """Send `answer`, or why it can't be sent. The receiver gets a copy, in this process too."""
    try:
        await link.send(answer if link.copies else decode(encode(answer)))
    except WireError as error:
        await link.send(Answer(None, f"{who} gave what can't be sent ({error}). Use {_PLAIN}."))


async def answer_query(
    link: Link[Answer, object], query: Query, ask: Callable[[Query], Awaitable[Any]]
) -> None:
    """Send back what `ask(query)` returns or raises."""
    what = f"'{query.name}'"
    try:
        answer = Answer(await ask(query))
    except (UsageError, CallFailed) as error:
        answer = Answer(None, str(error), is_misuse=isinstance(error, UsageError))
    except Exception as error:
        answer = Answer.of_error(what, error)
    await send_answer(link, answer, what)


def plain_copy(value: Any, what: str) -> Any:
    """Return `value` as it would arrive in another process. `what` names it in an error."""
    try:
        return decode(encode(value))
    except WireError as error:
        raise UsageError(f"{what} can't be sent to a worker ({error}). Use {_PLAIN}.") from None
