"""The life of one env object, and of the processes that it starts."""

import copy
import gc
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import gymnasium

from asyncrl.actors.families import end_children, marked_children
from asyncrl.actors.platform import child_pids, thread_children
from asyncrl.data.seeds import derive_seed
from asyncrl.envs.awaited import has_coroutines
from asyncrl.envs.calls import Caller, Wrap
from asyncrl.envs.context import EnvContext
from asyncrl.envs.env_spaces import EnvSpaces
from asyncrl.envs.generators import OwnGenerators
from asyncrl.envs.heartbeat import CLOSE, RESET, START, Heartbeat
from asyncrl.envs.joint import JointEnv
from asyncrl.envs.masks import WithMask
from asyncrl.envs.proxy_wrappers import then
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.envs.watch import Findings
from asyncrl.stats.journal import Journal

_OWNER = "ASYNCRL_ENV"  # In a process's environment, it survives the death of a launcher script.


class EnvInstance:
    """One incarnation of an env. `close` must be called even if `build` raised.

    Its life is `build`, then `watch`, and then a first `reset`, after which `spaces` can settle.
    `step` and `reset` are bare: use them through `call`, or inside a `Blocking` block.
    """

    step: Callable[[Any], Any]
    spaces: EnvSpaces

    def __init__(self, spec: EnvGroupSpec, context: EnvContext, heartbeat: Heartbeat) -> None:
        self.context = context
        self.env: Any = None
        self.base: Any = None
        """The env within all wrappers."""
        self.journal: Journal | None = None
        self.is_coroutine = False
        self._spec = spec
        own = spec.deterministic and not spec.threads
        self._wrap: Wrap = OwnGenerators(context.seed).around if own else _unchanged
        self._caller = Caller(spec, context, heartbeat, self._wrap)
        self.call = self._caller.call
        self._seed: int | None = context.seed
        self._children: set[int] = set()
        self._thread = 0

    async def build(self) -> None:
        """Construct the env."""
        self._caller.shares_loop = has_coroutines(self._spec.recipe.creator())
        collections = _count_promotions()
        try:
            await self.call(START, self._construct)
        except Exception as error:
            _let_go(error, is_young=_count_promotions() == collections)
            raise
        env = self.env
        self.base = getattr(env, "unwrapped", env)
        self.is_coroutine = has_coroutines(env.env if isinstance(env, WithMask) else env)
        self._caller.shares_loop = self.is_coroutine
        if isinstance(env, JointEnv):
            await self.call(RESET, self._find_masks)
        self.spaces = EnvSpaces(self._spec.recipe, env, self._bare)

    def watch(self, findings: Findings) -> None:
        """Make the env ready to play, within any monitor and recorder."""
        spec = self._spec.watch
        if spec.declared is not None:
            self.journal = Journal(spec.declared, findings.inbox)
        on_error = findings.write_errors.append
        self.env = spec.attach(self.env, self.journal, self.context.index, on_error)
        self.step, self._reset = self._wrap(self.env.step), self._wrap(self.env.reset)
        if not self._spec.recipe.is_vector:
            _seed_spaces(self.base, self.context.seed)

    def seed_next_reset(self) -> None:
        self._seed = self.context.seed

    def reset(self) -> Any:
        """Begin an episode. Only the first is given a seed."""
        seed, self._seed = self._seed, None
        # Listing children is slow on some systems, so an env that began with none is let off.
        if seed is None and not self._children:
            return then(self._reset(), self.spaces.check_reset)
        with self.claiming_children():
            return then(self._reset(seed=seed), self.spaces.check_reset)

    async def close(self) -> None:
        """Close the env, then kill whatever it started and left running."""
        try:
            with anyio.CancelScope(shield=True):
                await self.call(CLOSE, self._close)
        finally:
            self.env = self.base = self._bare = None
            for name in ("step", "_reset", "spaces"):  # The env's finaliser may free a port.
                self.__dict__.pop(name, None)
            if self._spec.threads:
                end_children(thread_children(self._thread))
            else:
                end_children(self._children | marked_children(_OWNER, str(id(self))))
            self._caller.close()

    def _construct(self) -> None:
        self._thread = threading.get_native_id()
        with self.claiming_children():
            self.env, self._bare = self._wrap(self._spec.recipe.build)(len(self._spec.indices))

    def _find_masks(self) -> Any:
        with self.claiming_children():
            return self._wrap(self.env.find_masks)(self.context.seed)

    def _close(self) -> Any:
        return self.env.close() if hasattr(self.env, "close") else None

    @contextmanager
    def claiming_children(self) -> Iterator[None]:
        """Take the processes that begin within the block for this env's, to be ended with it."""
        if self._spec.threads:  # Others are at work too, but a thread's children can be listed.
            yield
            return
        others = child_pids() - self._children
        os.environ[_OWNER] = str(id(self))
        try:
            yield
        finally:
            os.environ.pop(_OWNER, None)
            self._children = child_pids() - others


def _unchanged(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def _seed_spaces(env: Any, seed: int) -> None:
    """Many envs sample from their own spaces. One that the class holds is shared, so copy it."""
    for name in ("observation_space", "action_space"):
        if isinstance(space := getattr(env, name, None), gymnasium.Space):
            if space is getattr(type(env), name, None):
                setattr(env, name, copy.deepcopy(space))
            getattr(env, name).seed(derive_seed(seed, name))


def _count_promotions() -> int:
    """Count the garbage collections that have moved objects into the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _let_go(error: BaseException, *, is_young: bool) -> None:
    """Free a half-built env and its ports. It can't be closed, and lives on in the traceback.

    Beside torch a full collection takes a tenth of a second, so it is spared if the env `is_young`.
    """
    chain = [error]
    for link in chain:
        traceback.clear_frames(link.__traceback__)
        chain += [e for e in (link.__cause__, link.__context__) if e and e not in chain]
    gc.collect(1 if is_young else 2)
