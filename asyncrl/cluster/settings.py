"""The section `cluster`. See docs/clusters.md."""

from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeFloat, model_validator

from asyncrl.algorithms.settings import Section

MAX_ENVS, MAX_WORKERS = 1 << 20, 1 << 10


class TlsSettings(Section):
    """A server's. Without a `certificate`, it makes its own."""

    tls: bool | None = True
    certificate: Path | None = None
    key: Path | None = None

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("a key needs its certificate")
        if self.certificate and self.tls is False:
            raise ValueError("a certificate is of no use with tls=false")
        return self


class RaySettings(Section):
    """Where Ray is, and what each worker needs of it."""

    address: str = "auto"
    cpus: NonNegativeFloat = 1.0
    gpus: NonNegativeFloat = 0.0
    memory: int | None = Field(None, ge=1)
    resources: dict[str, NonNegativeFloat] = Field(default_factory=dict)


class ClusterSettings(TlsSettings):
    tls: bool = True
    advertise: str | None = None
    timeout: float = Field(10.0, ge=0.1, le=3600)
    slow_link: NonNegativeFloat | None = 0.005
    compress: bool = False
    max_guests: int = Field(1024, ge=1, le=1 << 16)
    ray: RaySettings = RaySettings()
