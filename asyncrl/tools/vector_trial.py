"""Step a native vector env with random actions, in a worker as training would."""

from collections.abc import Sequence
from time import monotonic

from asyncrl.config.layers import Layer, merge
from asyncrl.config.specs import RunSpec
from asyncrl.data.spaces import Spaces
from asyncrl.errors import RunFailed
from asyncrl.rollouts.opening import open_sampler
from asyncrl.tools.problems import Problem
from asyncrl.tools.trial import SECONDS, STEPS, Findings, never_ends

_OF_THE_ENV = ("env", "env_config", "wrappers", "envs", "vectorize", "check_env", "faults", "seed")
_STEPS_IN_A_CALL = 20  # Of each copy.


async def try_vector_env(spec: RunSpec, given: Sequence[Layer]) -> Findings:
    """Return what a trial finds. A step's time is one copy's, with the worker's own work."""
    settings = {key: value for key, value in merge(given).items() if key in _OF_THE_ENV}
    settings |= {"workers": 1, "faults.restart": False, "model.mask": spec.settings.model.mask}
    steps = episodes = 0
    try:
        async with open_sampler(**settings) as sampler:
            began = monotonic()
            while steps < STEPS * sampler.envs and monotonic() < began + SECONDS:
                chunks = await sampler.sample(steps=_STEPS_IN_A_CALL * sampler.envs)
                steps += sum(len(chunk.rewards) for chunk in chunks)
                episodes += sum(chunk.terminated or chunk.truncated for chunk in chunks)
            seconds = monotonic() - began
    except RunFailed as failure:
        return Findings(problems=[Problem("failed in its worker", str(failure), is_error=True)])
    return Findings(
        problems=[] if episodes or steps < STEPS * sampler.envs else [never_ends()],
        spaces=Spaces(sampler.observation_space, sampler.action_space).describe(),
        seconds={"step": seconds / steps},
        steps=steps,
        episodes=episodes,
    )
