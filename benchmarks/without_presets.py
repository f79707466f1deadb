"""Registered envs without their ids, so that no preset applies to them."""

import gymnasium
import numpy as np


class Plain(gymnasium.Wrapper):
    """The env `name`, less the `hidden` entries of its observation; or with that flattened."""

    def __init__(self, name, hidden=(), flat=False, **config):
        env = gymnasium.make(name, disable_env_checker=True, **config)
        if hidden:
            space = env.observation_space
            low, high = (np.delete(bound, hidden) for bound in (space.low, space.high))
            env = gymnasium.wrappers.TransformObservation(
                env, lambda x: np.delete(x, hidden), gymnasium.spaces.Box(low, high)
            )
        super().__init__(gymnasium.wrappers.FlattenObservation(env) if flat else env)


class MinAtar(Plain):
    """A game of MinAtar (Young and Tian, 2019), flattened, for at most 2,500 steps."""

    def __init__(self, game):
        from minatar.gym import register_envs

        name = f"MinAtar/{game}-v1"
        if name not in gymnasium.registry:
            register_envs()
        super().__init__(name, flat=True, max_episode_steps=2500)


def plain(name: str, **config) -> dict:
    """Return the settings that name a `Plain` env."""
    return {"env": f"{__file__}:Plain", "env_config": {"name": name, **config}}


def minatar(game: str) -> dict:
    """Return the settings that name a `MinAtar` env."""
    return {"env": f"{__file__}:MinAtar", "env_config": {"game": game}}
