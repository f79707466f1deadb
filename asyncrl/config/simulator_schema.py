"""The settings of the section `simulators`, and those that `serve` shares with it."""

from collections.abc import Mapping
from typing import Annotated, Any

import gymnasium
from pydantic import BeforeValidator, Field

from asyncrl.config.cluster_schema import TlsSettings
from asyncrl.data.plain_spaces import read_spaces, write_space
from asyncrl.errors import UsageError


class ClientSettings(TlsSettings):
    """Who may call a server that speaks `serve`'s protocol."""

    token: bool = True
    """If false, any user of this host may call. That is only for loopback, with no TLS."""
    tls: bool | None = None
    """Unset, it is used off loopback, or with a `certificate`."""
    clients: int = Field(1000, ge=1, le=1 << 16)
    """The most at a time, counting each agent of a client as one."""

    def uses_tls(self, *, is_loopback: bool) -> bool:
        """Say whether a server is to use TLS. Refuse to do without a token where that is unsafe."""
        tls = self.tls
        if tls is None:
            tls = bool(self.certificate) or not is_loopback
        if not self.token and (tls or not is_loopback):
            raise UsageError("token=false is only for loopback, with no TLS. Leave it out.")
        return tls


def _as_form(given: Any) -> Any:
    """Check a pair of spaces, either of which may be Gymnasium's, and return their plain form."""
    if not isinstance(given, Mapping):
        return given
    try:
        form = {
            side: write_space(space) if isinstance(space, gymnasium.Space) else space
            for side, space in given.items()
        }
        read_spaces(form)
    except UsageError as error:
        raise ValueError(str(error).rstrip(".")) from None
    return form


class SimulatorSettings(ClientSettings):
    """The section `simulators`: [programs that call in](simulators.md), to be trained on."""

    listen: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """`HOST:PORT`, for them to call. A bare port is on loopback, and port 0 is any free one."""
    advertise: str | None = None
    """The host that `simulators/address` names, as for `cluster.advertise`."""
    spaces: Annotated[dict[str, Any] | None, BeforeValidator(_as_form)] = None
    """With no `env`, their `observation` and `action`. Unset, the first client declares them."""
