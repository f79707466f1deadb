"""Send the coordinator a role's utilisation: how busy it is, and how much passes through it."""

import anyio

from asyncrl.roles.messages import REPORTS, Report, WorkerStats
from asyncrl.stats.utilisation import Utilisation
from asyncrl.wire import Link, Switchboard

_INTERVAL = 0.2


async def report_utilisation(utilisation: Utilisation, board: Switchboard) -> None:
    """Send what is added to `utilisation`, a few times a second, until cancelled."""

    async def send(link: Link[Report, None]) -> None:
        while True:
            await utilisation.bell.until(lambda: utilisation.sums)
            await link.send(WorkerStats(utilisation=utilisation.take()))
            await anyio.sleep(_INTERVAL)

    await board.stay_linked(REPORTS, send)
