"""An env's spaces, which are read after its first `reset`, since some envs set them only there."""

from dataclasses import replace
from typing import Any

import gymnasium

from asyncrl.data.spaces import Space, Spaces, is_numeric, leaves
from asyncrl.envs.masks import WithMask
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.envs.wrapper_statistics import read_statistics
from asyncrl.errors import UsageError


class EnvSpaces:
    """Follows the spaces of one env that has just been built. `bare` is within its wrappers."""

    def __init__(self, recipe: EnvRecipe, env: Any, bare: Any) -> None:
        self._recipe, self._env, self._bare = recipe, env, bare
        self._base = getattr(env, "unwrapped", env)
        self._declared = self._current()
        self._base_actions = getattr(self._base, "action_space", None)
        self._guards_actions = False

    def check_declared(self) -> None:
        """Refuse spaces that are not Gymnasium's, before `reset` fails less clearly."""
        leaves(self._declared.observation)
        leaves(self._declared.action)

    def finalize(self) -> Spaces:
        """Return the spaces as the first `reset` left them."""
        recipe, declared, now = self._recipe, self._declared, self._current()
        mask_key = self._env.found_mask_key() if isinstance(self._env, WithMask) else None
        has_new_form = recipe.check_env and _form(now.observation) != _form(declared.observation)
        if not (mask_key or has_new_form):
            now = replace(now, observation=declared.observation)
        if not recipe.check_env:
            now = replace(now, action=declared.action)
        elif isinstance(self._base_actions, gymnasium.Space) and is_numeric(self._base_actions):
            self._guards_actions = True
            if now.action == declared.action:  # Then a wrapper may be hiding a change beneath it.
                self.check_reset(None)
            self._base_actions = self._base.action_space
        return replace(
            now,
            bare=recipe.spaces_of(self._bare) if recipe.wrappers or mask_key else None,
            mask_key=mask_key,
            has_statistics=bool(read_statistics(self._env)),
        )

    def check_reset(self, result: Any) -> None:
        """Refuse a change of the actions once the spaces are settled."""
        if not self._guards_actions or (now := self._base.action_space) is self._base_actions:
            return
        if now != self._base_actions:
            raise UsageError(
                f"{self._recipe.name} changed its action space in reset, from {self._base_actions} "
                f"to {now}. Set it once, in __init__, to all that can ever be done, and rule "
                "options out with an action mask."
            )
        self._base_actions = now

    def _current(self) -> Spaces:
        if self._recipe.is_vector:
            return Spaces(self._env.single_observation_space, self._env.single_action_space)
        return Spaces(self._env.observation_space, self._env.action_space)


def _form(space: Space) -> list[Any]:
    """Describe a space but for the bounds of its Boxes, which may differ from copy to copy."""
    return [
        (path, (leaf.shape, leaf.dtype) if isinstance(leaf, gymnasium.spaces.Box) else repr(leaf))
        for path, leaf in leaves(space)
    ]
