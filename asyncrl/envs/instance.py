"""One env object from its construction to its closing, with the processes that it starts."""

import copy
import gc
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import anyio
import gymnasium

from asyncrl.actors.families import end_children, marked_children
from asyncrl.actors.platform import child_pids, thread_children
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Space, Spaces, is_numeric, leaves
from asyncrl.envs.awaited import has_coroutines
from asyncrl.envs.calls import Caller, Wrap
from asyncrl.envs.context import EnvContext
from asyncrl.envs.generators import OwnGenerators
from asyncrl.envs.heartbeat import CLOSE, RESET, START, Heartbeat
from asyncrl.envs.joint import JointEnv
from asyncrl.envs.masks import WithMask
from asyncrl.envs.proxy_wrappers import then
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.envs.watch import Findings
from asyncrl.envs.wrapper_statistics import read_statistics
from asyncrl.errors import UsageError
from asyncrl.stats.journal import Journal

# The environment variable that marks an env's processes. It survives a launcher script's death.
_OWNER = "ASYNCRL_ENV"


class EnvSpaces:
    """Reads the spaces of one built env, and refuses later changes to its actions.

    They are final only after the first `reset`, since some envs set them there. `bare` is the env
    within the run's wrappers.
    """

    def __init__(self, recipe: EnvRecipe, env: Any, bare: Any) -> None:
        self._recipe = recipe
        self._env = env
        self._bare = bare
        self._base = getattr(env, "unwrapped", env)
        self._declared = self._current()
        self._base_actions = getattr(self._base, "action_space", None)
        self._guards_actions = False

    def check_declared(self) -> None:
        """Refuse spaces that are not Gymnasium's, before `reset` fails less clearly."""
        leaves(self._declared.observation)
        leaves(self._declared.action)

    def finalize(self) -> Spaces:
        """Return the spaces as the first `reset` left them, and guard the actions from then on."""
        recipe = self._recipe
        declared = self._declared
        current = self._current()
        mask_key = self._env.found_mask_key() if isinstance(self._env, WithMask) else None
        has_new_form = recipe.check_env and _form(current.observation) != _form(
            declared.observation
        )
        if not (mask_key or has_new_form):
            current = replace(current, observation=declared.observation)
        if not recipe.check_env:
            current = replace(current, action=declared.action)
        elif isinstance(self._base_actions, gymnasium.Space) and is_numeric(self._base_actions):
            self._guards_actions = True
            if (
                current.action == declared.action
            ):  # Then a wrapper may be hiding a change beneath it.
                self.check_reset(None)
            self._base_actions = self._base.action_space
        return replace(
            current,
            bare=recipe.spaces_of(self._bare) if recipe.wrappers or mask_key else None,
            mask_key=mask_key,
            has_statistics=bool(read_statistics(self._env)),
        )

    def check_reset(self, result: Any) -> None:
        """Refuse a change of the action space by a `reset` after the first."""
        if not self._guards_actions:
            return
        current = self._base.action_space
        if current is self._base_actions:
            return
        if current != self._base_actions:
            raise UsageError(
                f"{self._recipe.name} changed its action space in reset, from {self._base_actions} "
                f"to {current}. Set it once, in __init__, to all that can ever be done, and rule "
                "options out with an action mask."
            )
        self._base_actions = current

    def _current(self) -> Spaces:
        if self._recipe.is_vector:
            return Spaces(self._env.single_observation_space, self._env.single_action_space)
        return Spaces(self._env.observation_space, self._env.action_space)


class EnvInstance:
    """One built env. A restart makes a new instance.

    Call `build`, then `watch`, and then a first `reset`, after which `spaces` can be finalized.
    `close` must be called even if `build` raised. `step` and `reset` have no deadline of their own:
    use them through `call`, or inside a `Blocking` block.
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
        has_own_generators = spec.deterministic and not spec.threads
        self._wrap: Wrap = OwnGenerators(context.seed).around if has_own_generators else _unchanged
        self._caller = Caller(spec, context, heartbeat, self._wrap)
        self.call = self._caller.call
        self.reset_arguments = spec.recipe.reset_arguments
        self._seed: int | None = context.seed
        self._children: set[int] = set()
        self._thread_id = 0

    async def build(self) -> None:
        """Construct the env within its wrappers."""
        self._caller.shares_loop = has_coroutines(self._spec.recipe.creator())
        collections = _count_promotions()
        try:
            await self.call(START, self._construct)
        except Exception as error:
            _free_half_built(error, is_young=_count_promotions() == collections)
            raise
        env = self.env
        self.base = getattr(env, "unwrapped", env)
        self.is_coroutine = has_coroutines(env.env if isinstance(env, WithMask) else env)
        self._caller.shares_loop = self.is_coroutine
        if isinstance(env, JointEnv):
            await self.call(RESET, self._find_masks)
        self.spaces = EnvSpaces(self._spec.recipe, env, self._bare)

    def watch(self, findings: Findings) -> None:
        """Put any monitor and recorder around the env, and make it ready to play."""
        spec = self._spec.watch
        if spec.declared is not None:
            self.journal = Journal(spec.declared, findings.inbox)
        on_error = findings.write_errors.append
        self.env = spec.attach(self.env, self.journal, self.context.index, on_error)
        self.step = self._wrap(self.env.step)
        self._reset = self._wrap(self.env.reset)
        if not self._spec.recipe.is_vector:
            _seed_spaces(self.base, self.context.seed)

    def seed_next_reset(self) -> None:
        """Have the next `reset` be given the seed again, as the first was."""
        self._seed = self.context.seed

    def reset(self) -> Any:
        """Begin an episode. Only the first is given a seed."""
        seed = self._seed
        self._seed = None
        arguments = self.reset_arguments()
        # Listing children is slow on some systems, so an env that began with none is spared it.
        if seed is None and not self._children:
            return then(self._reset(**arguments), self.spaces.check_reset)
        with self.claiming_children():
            return then(self._reset(seed=seed, **arguments), self.spaces.check_reset)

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
                end_children(thread_children(self._thread_id))
            else:
                end_children(self._children | marked_children(_OWNER, str(id(self))))
            self._caller.close()

    def _construct(self) -> None:
        self._thread_id = threading.get_native_id()
        with self.claiming_children():
            self.env, self._bare = self._wrap(self._spec.recipe.build)(len(self._spec.indices))

    def _find_masks(self) -> Any:
        with self.claiming_children():
            return self._wrap(self.env.find_masks)(seed=self.context.seed, **self.reset_arguments())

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


def _form(space: Space) -> list[Any]:
    """Describe a space but for the bounds of its Boxes, which may differ from copy to copy."""
    return [
        (path, (leaf.shape, leaf.dtype) if isinstance(leaf, gymnasium.spaces.Box) else repr(leaf))
        for path, leaf in leaves(space)
    ]


def _unchanged(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def _seed_spaces(env: Any, seed: int) -> None:
    """Seed an env's spaces, since many envs sample from their own.

    A space that the class holds is shared by all copies, so it is copied first.
    """
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if isinstance(space, gymnasium.Space):
            if space is getattr(type(env), name, None):
                setattr(env, name, copy.deepcopy(space))
            getattr(env, name).seed(derive_seed(seed, name))


def _count_promotions() -> int:
    """Count the garbage collections that have moved objects into the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _free_half_built(error: BaseException, *, is_young: bool) -> None:
    """Free a half-built env and its ports. It can't be closed, and lives on in the traceback.

    Beside torch a full collection takes a tenth of a second, so it is spared if the env `is_young`.
    """
    chain = [error]
    for link in chain:
        traceback.clear_frames(link.__traceback__)
        chain += [e for e in (link.__cause__, link.__context__) if e and e not in chain]
    gc.collect(1 if is_young else 2)
