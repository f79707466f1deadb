import asyncio
import threading

from asyncrl.concurrency import OwnThread
from tests.waiting import PATIENCE


def test_an_abandoned_thread_does_not_wait_for_a_loop_that_has_stopped():
    """If it did, the interpreter would wait for it for ever as it exits."""
    began, may_end, threads = threading.Event(), threading.Event(), []

    def work():
        threads.append(threading.current_thread())
        began.set()
        may_end.wait()

    async def call():
        async with OwnThread().running(abandon_on_cancel=True) as thread:
            await thread.call(work)

    async def abandon():
        task = asyncio.create_task(call())
        await asyncio.to_thread(began.wait)
        task.cancel()
        await asyncio.wait([task])

    with asyncio.Runner() as runner:
        runner.run(abandon())  # The loop now stands still, and is not yet closed.
        may_end.set()
        threads[0].join(PATIENCE)
        assert not threads[0].is_alive()
