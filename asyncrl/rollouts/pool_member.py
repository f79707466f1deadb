"""One member of a pool: a sampler that runs the pool's calls, one at a time.

The pool's documentation calls a member a worker, as it usually lives in its envs' worker process.
"""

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
    """A member's first message, which says which one it is."""

    index: int


@message
class PoolCall:
    """A request to run a function, or a method by its name, on a member's sampler."""

    payload: bytes
    """The function or the name, the arguments and the keywords: pickled, or as plain data."""
    is_pickled: bool


@message
class Begun:
    """Word that a member has begun its next call, which its death would now use up."""


FromMember = Joined | Begun | Answer
ToMember = PoolCall | Weights
CALLS: Service[FromMember, ToMember] = Service("calls")
"""Served by the pool. A member sends `Joined`; then each call gets `Begun` and an `Answer`."""


async def run_member(
    spec: SamplerSpec, board: Switchboard, actor: Actor, *, allows_code: bool
) -> None:
    """Run a member until cancelled. Without `allows_code`, it refuses calls that are pickled."""
    async with attach_sampler(spec, board, actor.incarnation) as sampler:
        await board.stay_linked(CALLS, partial(_run_calls, sampler, actor, allows_code=allows_code))


async def _run_calls(
    sampler: Sampler, actor: Actor, link: Link[FromMember, ToMember], *, allows_code: bool
) -> None:
    who = f"worker {sampler.index}"
    new_weights: Weights | None = None
    await link.send(Joined(sampler.index))
    while True:
        request = await link.receive()
        if isinstance(request, Weights):
            new_weights = request
            continue
        actor.progressed()  # A death from here on uses up a call, so it can't recur for ever.
        await anyio.lowlevel.checkpoint()
        await link.send(Begun())
        try:
            if new_weights is not None:  # Weights that don't fit fail each call, not the worker.
                sampler.set_weights(new_weights.arrays, new_weights.version)
                new_weights = None
            if request.is_pickled and not allows_code:
                raise UsageError(
                    f"{who} is on a guest that runs no code of the head's. Call a method by its "
                    "name, with plain data, or start that guest with --allow-code."
                )
            answer = Answer(await _run_call(sampler, request))
        except UsageError as error:
            answer = Answer(None, str(error), is_misuse=True)
        except BaseException as error:
            # The user's own `sys.exit()` or stray cancellation fails only the call.
            if not (isinstance(error, Exception) or is_own_exit(error)):
                raise
            answer = Answer.of_error(who, error)
        await send_answer(link, answer, who)
        del answer  # It may be large, and the next call far off.


async def _run_call(sampler: Sampler, call: PoolCall) -> object:
    unpack = pickle.loads if call.is_pickled else decode
    work, arguments, keywords = unpack(call.payload)
    if isinstance(work, str):
        method = None if work.startswith("_") else getattr(sampler, work, None)
        if not callable(method):
            known = [name for name in dir(Sampler) if not name.startswith("_")]
            raise UsageError(f"a sampler has no method '{work}'. {suggest(work, known)}")
        result = method(*arguments, **keywords)
    else:
        result = work(sampler, *arguments, **keywords)
    return await result if inspect.isawaitable(result) else result
