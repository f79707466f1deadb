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
    """`stored` says whether the name in `record.writer` is."""
    switches = settings.monitor.model_dump()
    declared = {
        name: Statistic(own.event or name, **own.model_dump(exclude={"event"}))
        for name, own in settings.statistics.items()
    }
    for name, usual in _USUAL.items():
        if switches[name]:
            declared.setdefault(usual.event, usual)
    has_journal = switches.pop("steps") or declared
    record = _resolve_record(settings.record, stored=stored)
    plan = WatchSpec(declared if has_journal else None, Switches(**switches), record)
    if isinstance(settings, Settings) and settings.is_vector and (has_journal or record):
        raise UsageError(
            "statistics, monitor and record follow each env object, and a native vector env is "
            "one for all. Leave them out, or use vectorize=sync."
        )
    return plan


def _resolve_record(record: RecordSettings, *, stored: bool) -> RecordSpec | None:
    if record.dir and record.writer is not None:
        raise UsageError("record has both a dir and a writer. Give one.")
    if record.dir:
        writer = partial(EpisodeFolder, EpisodeFolder(record.dir, fresh=False).path, fresh=False)
    elif record.writer is not None:
        writer = registry.find_writer(record.writer, stored=stored).value
    elif record.states or record.frames:
        raise UsageError("there is nowhere to record to. Give record.dir, or record.writer.")
    else:
        return None
    states = "state" if record.states is True else record.states or None
    return RecordSpec(writer, states, record.frames)
