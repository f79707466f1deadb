"""Deep Deterministic Policy Gradient (Lillicrap et al., 2016), with Gaussian exploration.

It is TD3 without that algorithm's three additions, so its update is in `td3.py`.
"""

from pydantic import Field, NonNegativeFloat, PositiveInt

from asyncrl.algorithms.settings import load_presets
from asyncrl.algorithms.td3 import TD3


class DDPG(TD3):
    """TD3 with one critic, no delay of the actor's updates, and no noise on target actions."""

    class Settings(TD3.Settings):
        critics: int = Field(1, ge=1, le=64)
        policy_delay: PositiveInt = 1
        target_noise: NonNegativeFloat = 0.0

    presets = load_presets("ddpg")
