"""Load the fixed opponents that `self_play.opponents`, `eval.against` or `evaluate` name.

Another run's policy is copied as a *record* of plain data. A run keeps those in its checkpoints and
sends them to its guests, so the other run may then change, move or go.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncrl.algorithms.opponents import Opponent
from asyncrl.config import registry
from asyncrl.config.opponents import is_random, is_run, label_opponents, name_opponents
from asyncrl.data.spaces import Spaces
from asyncrl.storage import checkpoints
from asyncrl.storage.load_policy import acting_settings, check_checkpoint, stored_agent
from asyncrl.storage.trust import POLICY, TO_ACT, check_trust

Records = dict[str, dict[str, Any]]
"""By the stored name of each opponent that is a run or a checkpoint."""


def copy_runs(
    opponents: Sequence[Any], *, trust: bool, run: Path | None = None, saved: Records | None = None
) -> Records:
    """Return a record of each opponent that is a run. Those that `run` has `saved` stand."""
    records = {}
    for name in filter(is_run, name_opponents(opponents)):
        if run and saved and name in saved:
            record = records[name] = saved[name]
            stored = record["settings"] | {POLICY: record["policy"]}
            check_trust(run, stored, (*TO_ACT, "algo"), {}, trust=trust)
            continue
        path, checkpoint = checkpoints.locate(name)
        check_checkpoint(path, checkpoint, (*TO_ACT, "algo") if run else TO_ACT, {}, trust=trust)
        records[name] = {
            "policy": checkpoint.policy,
            "settings": acting_settings(checkpoint.settings),
            "spaces": checkpoint.spaces.describe(),
            "weights": checkpoint.snapshot.weights,
        }
    return records


def load_opponents(
    opponents: Sequence[Any], records: Mapping[str, Mapping[str, Any]], *, stored: bool, key: str
) -> tuple[Opponent, ...]:
    """Return the opponents that the setting `key` gives. `stored` is as in `config.registry`."""
    names = name_opponents(opponents)
    loaded = []
    for given, name, label in zip(opponents, names, label_opponents(names), strict=True):
        if is_random(given):
            loaded.append(Opponent(label=label))
        elif name in records:
            loaded.append(_from_record(label, records[name]))
        else:
            script = registry.find_script(given, stored=stored, key=key)
            loaded.append(Opponent(label=label, kind=script.value))
    return tuple(loaded)


def _from_record(label: str, record: Mapping[str, Any]) -> Opponent:
    return Opponent(
        label=label,
        kind=registry.find_policy(record["policy"]).value,
        agent=stored_agent(record["settings"], 0),
        spaces=Spaces.restore(record["spaces"]),
        weights=record["weights"],
    )
