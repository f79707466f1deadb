"""Messages between actors: a msgpack codec, frames, and links with flow control."""

from asyncrl.wire.codec import WireError, decode, encode, message
from asyncrl.wire.links import Link, LinkBroken, LinkClosed, Outbox, channel_pair, splice
from asyncrl.wire.sockets import socket_link
from asyncrl.wire.switchboard import Service, Switchboard, bind_service, open_switchboard

__all__ = [
    "Link",
    "LinkBroken",
    "LinkClosed",
    "Outbox",
    "Service",
    "Switchboard",
    "WireError",
    "bind_service",
    "channel_pair",
    "decode",
    "encode",
    "message",
    "open_switchboard",
    "socket_link",
    "splice",
]
