"""A simulator that asks `asyncrl serve` for its actions. It needs only `socket` and `msgpack`.

asyncrl train --env CartPole-v1 --dir runs/cartpole
asyncrl serve runs/cartpole &
python examples/serve_client.py runs/cartpole [PORT]
"""

import math
import socket
import sys
from pathlib import Path

import msgpack


def push(state: list[float], action: int) -> list[float]:
    """Move a cart and its pole on by 20 ms, with CartPole's masses and force."""
    _, speed, angle, spin = state
    sin, cos = math.sin(angle), math.cos(angle)
    thrust = ((10.0 if action else -10.0) + 0.05 * spin**2 * sin) / 1.1
    turning = (9.8 * sin - cos * thrust) / (0.5 * (4 / 3 - cos**2 / 11))
    rates = speed, thrust - 0.05 * turning * cos / 1.1, spin, turning
    return [value + 0.02 * rate for value, rate in zip(state, rates, strict=True)]


token = Path(sys.argv[1], "serve", "token").read_text().strip()
port = int(sys.argv[2]) if len(sys.argv) > 2 else 7470
with socket.create_connection(("127.0.0.1", port)) as server:
    replies = msgpack.Unpacker(server.makefile("rb", buffering=0))

    def ask(**request: object) -> dict:
        server.sendall(msgpack.packb(request))
        if "error" in (reply := next(replies)):
            raise RuntimeError(reply["error"])
        return reply

    print(ask(token=token))  # The answer is the greeting, which describes the spaces.
    state, reward, steps, has_fallen = [0.0, 0.0, 0.03, 0.0], None, 0, False
    while steps < 500 and not has_fallen:
        state = push(state, ask(observation=state, reward=reward)["action"])
        reward, steps, has_fallen = 1.0, steps + 1, abs(state[0]) > 2.4 or abs(state[2]) > 0.21
    ask(observation=state, reward=reward, terminated=has_fallen, truncated=not has_fallen)
    print(f"balanced for {steps} steps")
