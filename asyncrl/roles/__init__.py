"""The actors of a run, called roles. Each reaches the others by name, wherever they are."""

from collections.abc import Callable, Coroutine
from typing import Any

from asyncrl.actors import Actor
from asyncrl.wire import Switchboard

RoleFunction = Callable[[Switchboard, Actor], Coroutine[Any, Any, object]]
"""A role's work: an async function that runs until it is cancelled."""
