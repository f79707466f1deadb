"""The arguments of `join`. See docs/clusters.md."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from asyncrl.algorithms.settings import Section
from asyncrl.config.cluster_schema import MAX_ENVS, MAX_WORKERS
from asyncrl.config.layers import Layer, check, flatten, merge
from asyncrl.errors import UsageError, suggest

_OF_A_HOST = (
    "env",
    "env_config",
    "wrappers",
    "algo",
    "model.encoder",
    "replay.factory",
    "device",
    "learner.threads",
    "faults",
    "record",
)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


class GuestSettings(Section):
    workers: int | None = Field(None, ge=0, le=MAX_WORKERS)
    envs: int | None = Field(None, ge=1, le=MAX_ENVS)
    role: Annotated[
        list[Literal["replay", "inference", "learner"]],
        BeforeValidator(_listed),
    ] = Field(default_factory=list)
    allow_code: bool = False
    allow_env: Annotated[list[str], BeforeValidator(_listed)] = Field(default_factory=list)
    tls: bool = True
    authority: Path | None = None
    patience: PositiveFloat | None = 600.0


def read_settings(given: Sequence[Layer]) -> tuple[GuestSettings, Layer]:
    """Return the guest's own, and those of the run that are to differ on this host."""
    values: dict[str, Any] = merge(given)
    own = {key: values.pop(key) for key in values.keys() & GuestSettings.model_fields.keys()}
    settings = check(GuestSettings, own, given)
    for name, _ in flatten(values):
        if not any(f"{name}.".startswith(f"{known}.") for known in _OF_A_HOST):
            hint = suggest(name, [*GuestSettings.model_fields, *_OF_A_HOST])
            raise UsageError(f"a guest can't set '{name}': the head decides the rest. {hint}")
    if settings.role and (settings.envs or settings.workers is not None):
        raise UsageError("a guest has either a role or envs. For both, start two on this host.")
    if settings.authority and not settings.tls:
        raise UsageError("an authority is of no use without TLS. Leave one of them out.")
    return settings, Layer("the guest's settings", values)
