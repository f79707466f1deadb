"""The settings of the section `cluster`, and the limits on a run's size. See docs/clusters.md."""

from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeFloat, model_validator

from asyncrl.algorithms.settings import Section

MAX_ENVS = 1 << 20
MAX_WORKERS = 1 << 10
GUEST_ROLES = ("replay", "inference", "learner")
"""The roles that a guest may take over."""


class TlsSettings(Section):
    """How a server encrypts its connections. Without a `certificate`, it makes its own."""

    tls: bool | None = True
    """If false, guests need `--no-tls`."""
    certificate: Path | None = None
    """A PEM file of your own. Unset, one is made in the run's folder."""
    key: Path | None = None
    """The certificate's key, if that is in another file."""

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("a key needs its certificate")
        if self.certificate and self.tls is False:
            raise ValueError("a certificate is of no use with tls=false")
        return self


class RaySettings(Section):
    """The section `cluster.ray`: where Ray is, and what each worker needs of it."""

    address: str = "auto"
    """For `ray.init`."""
    cpus: NonNegativeFloat = 1.0
    """CPUs for each worker. In a sweep and with `--seeds`, this and the next three are for each
    run."""
    gpus: NonNegativeFloat = 0.0
    """GPUs for each worker."""
    memory: int | None = Field(None, ge=1)
    """Bytes for each worker."""
    resources: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """Custom ones for each worker, such as `{licence: 1}`."""


class ClusterSettings(TlsSettings):
    """The section `cluster`: how a head is reached by its guests, and how it treats them."""

    tls: bool = True
    advertise: str | None = None
    """The host that the `address` file and the printed command name. Unset, it is that of `listen`;
    or for `0.0.0.0` and `::`, this host's name."""
    timeout: float = Field(10.0, ge=0.1, le=3600)
    """Seconds of silence after which either end gives the other up."""
    slow_link: NonNegativeFloat | None = 0.005
    """A guest whose round trip takes more seconds acts for its own envs from then on. Null is
    never."""
    compress: bool = False
    """Use LZ4 for messages of 4 KiB and more. It suits pixels."""
    max_guests: int = Field(1024, ge=1, le=1 << 16)
    """Any more are refused."""
    ray: RaySettings = RaySettings()
