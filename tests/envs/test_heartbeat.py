"""The page that a worker shares with its watchdog."""

import subprocess
import sys

from asyncrl.envs.heartbeat import RELEASE_WITHIN, Heartbeat
from tests.waiting import wait_until

COUNT = 5000
SCRIBBLE = f"""
import sys
from asyncrl.envs.heartbeat import CALL_KIND, IDLE, STEP, STEP_CALLS, Heartbeat

heartbeat = Heartbeat({COUNT}, int(sys.argv[1]))
while True:
    for kind in (STEP, IDLE):
        heartbeat.head[CALL_KIND] = heartbeat.awaited[:] = kind
    heartbeat.head[STEP_CALLS] += 1
"""


def test_the_page_can_be_read_while_a_worker_writes_to_it(tmp_path):
    with (tmp_path / "page").open("w+b") as page:
        page.truncate(Heartbeat.size(COUNT))
        heartbeat = Heartbeat(COUNT, page.fileno())
        command = [sys.executable, "-c", SCRIBBLE, str(page.fileno())]
        with subprocess.Popen(command, pass_fds=[page.fileno()]) as worker:
            try:
                wait_until(lambda: heartbeat.step_calls)
                names = {name for _ in range(3000) for name, _, _ in heartbeat.awaited_calls()}
                names |= {call.name for _ in range(3000) if (call := heartbeat.call())}
            finally:
                worker.kill()
    assert names <= {"step"}


def test_a_release_is_requested_and_cancelled():
    heartbeat = Heartbeat(3)
    heartbeat.request_release(slice(1, 3), within_steps=50)
    assert heartbeat.release_requested.tolist() == [0, 1, 1]
    assert heartbeat.head[RELEASE_WITHIN] == 50
    heartbeat.cancel_release(slice(1, 3))
    assert not heartbeat.release_requested.any() and heartbeat.head[RELEASE_WITHIN] == 0
