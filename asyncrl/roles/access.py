"""`get_attr`, `set_attr` and `call`, which a run and a sampler both have."""

from collections.abc import Awaitable, Callable
from typing import Any

from asyncrl.envs.attributes import Query
from asyncrl.errors import UsageError
from asyncrl.roles.answers import plain_copy


class EnvAccess:
    """Reaches each env under its wrappers, between its steps. Values must be plain data."""

    def __init__(
        self,
        spans: Callable[[], Awaitable[list[range]]],
        ask: Callable[[Query], Awaitable[list[Any]]],
    ) -> None:
        """`spans` gives the indices of the envs that there are now."""
        self._spans = spans
        self._ask = ask

    async def get_attr(self, name: str) -> list[Any]:
        """Return each env's value of an attribute."""
        return await self._query(await self._spans(), "get", name, [], {})

    async def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute, now and after every restart. A list or tuple has a value per env."""
        count = sum(map(len, spans := await self._spans()))
        values = list(values) if isinstance(values, list | tuple) else [values] * count
        if len(values) != count:
            raise UsageError(
                f"set_attr got {len(values)} values of '{name}' for {count} envs. Give one for "
                f"each env; to give every env the same list, use [value] * {count}."
            )
        await self._query(spans, "set", name, values, {})

    async def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of each env, plain or async, and return the results."""
        return await self._query(await self._spans(), "call", name, list(arguments), keywords)

    async def _query(
        self, spans: list[range], verb: Any, name: str, arguments: list[Any], keywords: Any
    ) -> list[Any]:
        arguments, keywords = plain_copy((arguments, keywords), f"a value for '{name}'")
        answers = []
        for span in spans:
            own = arguments
            if verb == "set":
                own, arguments = arguments[: len(span)], arguments[len(span) :]
            answers += await self._ask(Query(verb, name, span.start, span.stop, own, keywords))
        return answers
