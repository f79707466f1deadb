"""The user's side of the env RPC: the `get_attr`, `set_attr` and `call` of a run or a sampler."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from asyncrl.envs.attributes import Query
from asyncrl.errors import UsageError
from asyncrl.roles.answers import plain_copy


class EnvAccess:
    """Reads and sets the attributes of running envs, and calls their methods.

    It reaches each env under its wrappers, between its steps. Values must be plain data.
    """

    def __init__(
        self,
        spans: Callable[[], Awaitable[list[range]]],
        ask: Callable[[Query], Awaitable[list[Any]]],
    ) -> None:
        """`spans` gives the indices of the envs that there are now. `ask` puts a query to them."""
        self._spans = spans
        self._ask = ask

    async def get_attr(self, name: str) -> list[Any]:
        """Return each env's value of an attribute."""
        return await self._query(await self._spans(), "get", name, [], {})

    async def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute, now and after every restart. A list or tuple has a value per env."""
        spans = await self._spans()
        count = sum(map(len, spans))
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
        self,
        spans: list[range],
        verb: Literal["get", "set", "call"],
        name: str,
        arguments: list[Any],
        keywords: dict[str, Any],
    ) -> list[Any]:
        """Ask each span of envs in turn. To `set`, `arguments` has a value for each env of all."""
        arguments, keywords = plain_copy((arguments, keywords), f"a value for '{name}'")
        answers = []
        envs_asked = 0
        for span in spans:
            own = arguments
            if verb == "set":
                own = arguments[envs_asked : envs_asked + len(span)]
            envs_asked += len(span)
            answers += await self._ask(Query(verb, name, span.start, span.stop, own, keywords))
        return answers
