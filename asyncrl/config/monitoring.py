"""Resolve the settings `statistics`, `monitor` and `record` into one spec."""

from functools import partial

from asyncrl.config import registry
from asyncrl.config.schema import RecordSettings, Settings, WatchSettings
from asyncrl.data.episode_files import EpisodeFolder
from asyncrl.envs.monitor import Switches
from asyncrl.envs.recorder import RecordSpec
from asyncrl.envs.watch import WatchSpec
from asyncrl.errors import UsageError
from asyncrl.stats.rollup import Statistic

# What each switch of `monitor` reports, unless `statistics` has one of the same name.
_USUAL = {
    "observations": Statistic("observation", by=("stage", "actor", "key")),
    "actions": Statistic("action", epoch="histogram", by=("actor", "head")),
    "rewards": Statistic("reward", episode="sum", by=("stage", "actor")),
    "info": Statistic("info", by=("actor", "key")),
}


def resolve_watch(settings: WatchSettings | Settings, *, stored: bool = False) -> WatchSpec:
    """Return the spec of what is measured and recorded of each env.

    `stored` says whether the name in `record.writer` comes from a stored run.
    """
    switches = settings.monitor.model_dump()
    declared = {
        name: Statistic(statistic.event or name, **statistic.model_dump(exclude={"event"}))
        for name, statistic in settings.statistics.items()
    }
    for name, usual in _USUAL.items():
        if switches[name]:
            declared.setdefault(usual.event, usual)
    counts_steps = switches.pop("steps")
    has_journal = counts_steps or bool(declared)
    record = _resolve_record(settings.record, stored=stored)
    if isinstance(settings, Settings) and settings.is_vector and (has_journal or record):
        raise UsageError(
            "statistics, monitor and record follow each env object, and a native vector env is "
            "one for all. Leave them out, or use vectorize=sync."
        )
    return WatchSpec(
        declared=declared if has_journal else None, switches=Switches(**switches), record=record
    )


def _resolve_record(record: RecordSettings, *, stored: bool) -> RecordSpec | None:
    """Return the spec of the section `record`, or None if nothing is to be recorded."""
    if record.dir and record.writer is not None:
        raise UsageError("record has both a dir and a writer. Give one.")
    if record.dir:
        folder = EpisodeFolder(record.dir, fresh=False)  # So a bad folder is refused at once.
        writer = partial(EpisodeFolder, folder.path, fresh=False)
    elif record.writer is not None:
        writer = registry.find_writer(record.writer, stored=stored).value
    elif record.states or record.frames:
        raise UsageError("there is nowhere to record to. Give record.dir, or record.writer.")
    else:
        return None
    attribute = "state" if record.states is True else record.states
    return RecordSpec(writer=writer, states=attribute or None, frames=record.frames)
