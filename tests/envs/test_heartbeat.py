import subprocess
import sys

from asyncrl.envs.heartbeat import Heartbeat
from tests.waiting import wait_until

COUNT = 5000
SCRIBBLE = f"""
import sys
from asyncrl.envs.heartbeat import IDLE, STEP, Heartbeat

heartbeat = Heartbeat({COUNT}, int(sys.argv[1]))
while True:
    for kind in (STEP, IDLE):
        heartbeat.head[2] = heartbeat.awaited[:] = kind
    heartbeat.head[3] += 1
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
