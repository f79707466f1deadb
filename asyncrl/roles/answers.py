"""What comes back when a user's code is run elsewhere: plain data, or an error as text."""

from collections.abc import Awaitable, Callable
from typing import Any, Self

from asyncrl.envs.attributes import Query
from asyncrl.errors import CallFailed, UsageError
from asyncrl.stats.faults import Fault
from asyncrl.wire import Link, WireError, decode, encode, message

_PLAIN = "numbers, text, bytes, arrays, episodes, and lists, tuples and dicts of them"


@message
class Answer:
    value: Any
    error: str | None = None
    is_misuse: bool = False

    @classmethod
    def of_error(cls, who: str, error: BaseException) -> Self:
        return cls(None, str(Fault.of(who, error)))

    def unwrap(self) -> Any:
        """Return the value, or raise the error."""
        if self.error is not None:
            raise (UsageError if self.is_misuse else CallFailed)(self.error)
        return self.value


async def send_answer(link: Link, answer: Answer, who: str) -> None:
    """Send `answer`, or why it can't be sent. The receiver gets a copy, in this process too."""
    try:
        await link.send(answer if link.copies else decode(encode(answer)))
    except WireError as error:
        await link.send(Answer(None, f"{who} gave what can't be sent ({error}). Use {_PLAIN}."))


async def answer_query(link: Link, query: Query, ask: Callable[[Query], Awaitable[Any]]) -> None:
    what = f"'{query.name}'"
    try:
        answer = Answer(await ask(query))
    except (UsageError, CallFailed) as error:
        answer = Answer(None, str(error), isinstance(error, UsageError))
    except Exception as error:
        answer = Answer.of_error(what, error)
    await send_answer(link, answer, what)


def plain_copy(value: Any, what: str) -> Any:
    """Return `value` as it would arrive in another process."""
    try:
        return decode(encode(value))
    except WireError as error:
        raise UsageError(f"{what} can't be sent to a worker ({error}). Use {_PLAIN}.") from None
