"""Reach `asyncrl serve` on another host. After this, requests go as in serve_client.py.

asyncrl serve runs/cartpole --listen 0.0.0.0:7470
ASYNCRL_TOKEN="$(cat runs/cartpole/serve/token)" python examples/secure_client.py HOST
"""

import hashlib
import hmac
import os
import socket
import ssl
import sys

import msgpack

token, nonce = os.environ["ASYNCRL_TOKEN"].strip().encode(), os.urandom(32)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # The proofs below cover it.

with context.wrap_socket(socket.create_connection((sys.argv[1], 7470))) as server:
    replies = msgpack.Unpacker(server.makefile("rb", buffering=0))

    def ask(**request: object) -> dict:
        server.sendall(msgpack.packb(request))
        if "error" in (reply := next(replies)):
            sys.exit(reply["error"])
        return reply

    text = nonce + ask(protocol="asyncrl serve", version=1, nonce=nonce)["nonce"]
    text += hashlib.sha256(server.getpeercert(binary_form=True)).digest()
    proof = ask(proof=hmac.digest(token, b"asyncrl serve client" + text, "sha256"))["proof"]
    if not hmac.compare_digest(proof, hmac.digest(token, b"asyncrl serve server" + text, "sha256")):
        sys.exit("the server does not hold the token")
    print(next(replies))  # The greeting, which describes the spaces.
