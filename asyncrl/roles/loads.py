"""Tell the reporter of a role's loads."""

import anyio

from asyncrl.roles.messages import REPORTS, Tally
from asyncrl.stats.loads import Loads
from asyncrl.wire import Link, Switchboard

_INTERVAL = 0.2


async def report_loads(loads: Loads, board: Switchboard) -> None:
    """Send what is added to `loads`, a few times a second, until cancelled."""

    async def send(link: Link) -> None:
        while True:
            await loads.bell.until(lambda: loads.sums)
            await link.send(Tally(loads=loads.take()))
            await anyio.sleep(_INTERVAL)

    await board.stay_linked(REPORTS, send)
