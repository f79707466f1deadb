"""The settings that suit a registered env. They lie under all that a user gives."""

from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec

from asyncrl.config.layers import Layer, merge
from asyncrl.config.registry import Component, declared


def preset(env: Component, algorithm: Component, given: Mapping[str, Any]) -> Layer:
    """Return the algorithm's settings for a registered env, with its default stop rule."""
    presets: Mapping[str, Any] = declared(algorithm, "presets", {})
    values: dict[str, Any] = {"stop": {}, **presets.get("default", {})}
    if isinstance(spec := env.value, EnvSpec):
        own = presets.get(f"{spec.namespace}/{spec.name}" if spec.namespace else spec.name, {})
        family = "ALE" if _is_atari(spec) else spec.namespace or ""
        layers = [values, presets.get(family, {}), own, env_preset(env, given)]
        values = merge([Layer("the preset", layer) for layer in layers])
        if spec.reward_threshold is not None:
            values["stop"] = {"return": spec.reward_threshold, **values["stop"]}
    return Layer(f"the preset for {env.name}", values)


def env_preset(env: Component, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return an Atari game's standard preprocessing. Its rewards are left for learners to clip."""
    if not (isinstance(env.value, EnvSpec) and _is_atari(env.value)):
        return {}
    if getattr(mode := given.get("vectorize"), "value", mode) == "vector_entry_point":
        return {"env_config": {"reward_clipping": False}}
    stack = {"FrameStackObservation": {"stack_size": 4}}
    return {"env_config": {"frameskip": 1}, "wrappers": ["AtariPreprocessing", stack]}


def _is_atari(spec: EnvSpec) -> bool:
    """That covers the older ids too, such as `PongNoFrameskip-v4`."""
    return spec.namespace == "ALE" or str(spec.entry_point).startswith("ale_py.")
