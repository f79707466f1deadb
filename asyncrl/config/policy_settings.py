"""Check the `model` and `learn` that each of many agents' policies may have of its own."""

from collections.abc import Sequence
from typing import TypeVar

from asyncrl.algorithms.settings import LearnSettings, ModelSettings
from asyncrl.config.layers import Layer, check
from asyncrl.config.schema import Settings
from asyncrl.errors import UsageError

Schema = TypeVar("Schema", bound=Settings)

# These shape the rows or the weights of all policies together, or name code.
_OF_THE_RUN = {
    "model": ("mask", "encoder"),
    "learn": ("unroll", "max_lag", "iteration_steps", "weight_averaging"),
}


def check_policies(
    settings: Schema, learn: type[LearnSettings] | None, layers: Sequence[Layer]
) -> Schema:
    """Return `settings` with each policy's own values validated, by the class `learn` too."""
    sections = {
        "model": (ModelSettings, settings.model.model_dump()),
        "learn": (learn, settings.learn),
    }
    policies = {}
    for name, policy in settings.policies.items():
        checked = {}
        for section, (schema, usual) in sections.items():
            own = getattr(policy, section)
            for key in _OF_THE_RUN[section]:
                if own.get(key) is not None:
                    raise UsageError(
                        f"policies.{name}.{section}.{key} can't differ among policies. Give it as "
                        f"{section}.{key}."
                    )
            if "gamma" in own and usual.get("fit_gamma"):  # As for the run's, it is meant exactly.
                own = {"fit_gamma": False} | own
            if own and schema:
                whole = check(schema, usual | own, layers, ("policies", name, section))
                checked[section] = whole.model_dump(include=set(own))
        policies[name] = policy.model_copy(update=checked)
    return settings.model_copy(update={"policies": policies})
