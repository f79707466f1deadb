"""One member of a pool: a sampler that runs the pool's calls, one at a time."""

import inspect
import pickle
from functools import partial

import anyio

from asyncrl.actors import Actor
from asyncrl.envs.calls import is_own_exit
from asyncrl.errors import UsageError, suggest
from asyncrl.roles.answers import Answer, send_answer
from asyncrl.roles.messages import Weights
from asyncrl.rollouts.sampler import Sampler, SamplerSpec, attach_sampler
from asyncrl.wire import Link, Service, Switchboard, decode, message


@message
class Joined:
    index: int


@message
class Order:
    call: bytes
    """A function or a method's name, and its arguments."""
    is_pickled: bool


@message
class Begun:
    pass


CALLS: Service[Joined | Begun | Answer, Order | Weights] = Service("calls")
"""Served by the pool. A member sends `Joined`; then each `Order` gets `Begun` and an `Answer`."""


async def run_member(
    plan: SamplerSpec, allows_code: bool, board: Switchboard, actor: Actor
) -> None:
    """Serve the plan's workers, and the pool, until cancelled."""
    async with attach_sampler(plan, board, actor.incarnation) as sampler:
        await board.stay_linked(CALLS, partial(_take_orders, sampler, allows_code, actor))


async def _take_orders(sampler: Sampler, allows_code: bool, actor: Actor, link: Link) -> None:
    who, weights = f"worker {sampler.index}", None
    await link.send(Joined(sampler.index))
    while True:
        order: Order | Weights = await link.receive()
        if isinstance(order, Weights):
            weights = order
            continue
        actor.progressed()  # A death from here on uses up a call, so it can't recur for ever.
        await anyio.lowlevel.checkpoint()
        await link.send(Begun())
        try:
            if weights is not None:  # Weights that don't fit fail each call, and not the worker.
                sampler.set_weights(weights.arrays, weights.version)
                weights = None
            if order.is_pickled and not allows_code:
                raise UsageError(
                    f"{who} is on a guest that runs no code of the head's. Call a method by its "
                    "name, with plain data, or start that guest with --allow-code."
                )
            answer = Answer(await _run(sampler, order))
        except UsageError as error:
            answer = Answer(None, str(error), is_misuse=True)
        except BaseException as error:
            if not (isinstance(error, Exception) or is_own_exit(error)):
                raise
            answer = Answer.of_error(who, error)
        await send_answer(link, answer, who)
        del answer


async def _run(sampler: Sampler, order: Order) -> object:
    function, arguments, keywords = (pickle.loads if order.is_pickled else decode)(order.call)
    if not isinstance(function, str):
        result = function(sampler, *arguments, **keywords)
    elif not function.startswith("_") and callable(method := getattr(sampler, function, None)):
        result = method(*arguments, **keywords)
    else:
        known = [name for name in dir(Sampler) if not name.startswith("_")]
        raise UsageError(f"a sampler has no method '{function}'. {suggest(function, known)}")
    return await result if inspect.isawaitable(result) else result
