"""Decide whether the code and the variables that a stored run names may be used.

A run's files may have been written by anyone. So what they name is used only if it is built in or
an installed env, if the user has named it again, or if this user's record has it. That record is
kept outside every run, and gains whatever the user trains with or accepts.
"""

import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import packages_distributions, requires
from pathlib import Path
from typing import Any

from asyncrl.config.layers import Layer, check, flatten, merge
from asyncrl.config.names import BUILT_IN_PATHS, is_in_current_folder, is_unnamed
from asyncrl.config.schema import Settings
from asyncrl.errors import UsageError, one_line
from asyncrl.files import state_folder
from asyncrl.secret_values import variables_in

log = logging.getLogger("asyncrl")

POLICY = "policy"
"""The key that stands, among the names of settings, for the policy class in a checkpoint."""

# The stored settings that are used to run a policy, to play it in its env, and to resume training.
TO_ACT = (POLICY, "model.encoder", "learn")
TO_PLAY = (*TO_ACT, "env", "wrappers")
TO_TRAIN = (
    *("env", "wrappers", "algo", "model.encoder", "learn", "eval.env", "sinks"),
    *(
        "replay.factory",
        "replay.demonstrations",
        "self_play.opponents",
        "eval.against",
        "record.writer",
        "record.dir",
        "listen",
        "simulators.listen",
        "launcher",
    ),
)

# For a setting that names code, the setting that holds its arguments.
_ARGUMENTS = {
    "env": "env_config",
    "eval.env": "eval.env_config",
    "model.encoder": "model.encoder_config",
}
# The settings that reach outside the run without naming code, and what each does, in words.
_ACTIONS = {
    "record.dir": "write episodes in",
    "listen": "listen on",
    "simulators.listen": "let simulators call",
    "launcher": "launch on",
}
# For a setting that opens a port, the settings that can turn off a guard of that port.
_GUARDS = {
    "listen": {"cluster.tls": "let guests call with no TLS"},
    "simulators.listen": {
        "simulators.token": "let simulators call with no token",
        "simulators.tls": "let simulators call with no TLS",
    },
}
_TRACKERS = ("wandb", "mlflow")
_OWN_ENVS = ("asyncrl.envs.cartpoles:CartPoles",)
_GYMNASIUMS_CLASS = re.compile(r"gymnasium\.(envs|wrappers)(\.[a-z]\w*)*:\w+")
# An id after the package that registers it, or a module such as PettingZoo's.
_ENV_ID = re.compile(r"[A-Za-z]\w*(:[\w/.-]+-v\d+|(\.[A-Za-z]\w*)+_v\d+)")
_ENV_LIBRARY = re.compile(r"(gymnasium|pettingzoo|ale.py)\b(?!.*extra ==)", re.IGNORECASE)

# The entries that this process has accepted, in case the record can't be written.
_accepted: set[str] = set()


@dataclass(frozen=True)
class _Use:
    """One thing that a stored setting would do, such as import a module or expand a variable."""

    setting: str
    what: str
    """What it is in words, such as `import sim:Robot`. The record's entries hash this text."""
    context: Any
    """What it would be done with. Accepting one use accepts no other with another context."""
    module: str | None = None
    """The top-level module that would be imported by name, if any."""
    is_variable: bool = False


def is_trusted_by(given: Sequence[Layer]) -> bool:
    """Return the setting `trust`. It counts only if the user gives it, never if a run stores it."""
    return check(Settings, {"trust": merge(given).get("trust", False)}, given).trust


def check_trust(
    run: Path,
    stored: Mapping[str, Any],
    needed: Collection[str],
    given: Mapping[str, Any],
    *,
    trust: bool,
) -> None:
    """Raise `UsageError` unless all that the `needed` settings of `stored` would do is allowed.

    `given` are the user's own settings, which take the place of stored ones. With `trust`, the
    rest is accepted and recorded.
    """
    replaced = {name for name, value in flatten(given) if value is not None}
    uses = [use for use in _list_uses(stored, needed) if use.setting not in replaced]
    if "env_config" in given and given["env_config"] is None:
        uses = [use for use in uses if not use.setting.startswith("env_config.")]
    unknown = [use for use in uses if not _is_recorded(use, run) and not _needs_no_trust(use)]
    if trust:
        _record(unknown, run)
    elif unknown:
        lines = dict.fromkeys(
            f"  {one_line(use.what)}  ({one_line(use.setting)})" for use in unknown
        )
        raise UsageError(
            f"you have not made or accepted {run} on this host, and opening it would:\n"
            + "\n".join(lines)
            + "\nIf you trust it, add --trust, or trust=True; or give those settings yourself."
        )


def record_own_run(run: Path, stored: Mapping[str, Any], policy: str) -> None:
    """Note that the user has trained with these settings, so that the run opens freely."""
    _record(list(_list_uses({**stored, POLICY: policy}, (*TO_TRAIN, POLICY))), run)


def _list_uses(stored: Mapping[str, Any], needed: Collection[str]) -> Iterator[_Use]:
    """Yield all that the `needed` settings of `stored` would import, expand or reach."""
    for key in needed:
        value = _look_up(stored, key)
        if key in _ACTIONS:
            if value is not None:
                yield _Use(key, f"{_ACTIONS[key]} {value}", None)
            for guard, what in _GUARDS.get(key, {}).items():
                if _look_up(stored, guard) not in (None, True):
                    yield _Use(guard, what, value)
            continue
        arguments_key = _ARGUMENTS.get(key, key)
        arguments = _look_up(stored, arguments_key)
        overrides = _policies_overrides(stored, arguments_key)
        whole = [arguments, overrides] if overrides else arguments
        if key not in ("learn", "replay.demonstrations"):
            for name, inline in _list_names(value):
                if _imports(key, name):
                    yield _import_use(key, name, whole if key in _ARGUMENTS else inline)
                elif key == "sinks" and name.lower() in _TRACKERS:
                    yield _Use(key, f"send the settings and metrics to {name}", None)
        if key == "eval.env" and value is None and isinstance(arguments, Mapping) and arguments:
            yield from _list_inherited_variables(stored, arguments)
        context = [stored.get("algo") if key == "learn" else value, whole]
        for setting, leaf in flatten({arguments_key: arguments}):
            for name in variables_in(leaf):
                yield _Use(setting, f"expand ${{env:{name}}}", context, is_variable=True)


def _policies_overrides(stored: Mapping[str, Any], key: str) -> list[Any]:
    """Return what many agents' policies lay over the setting `key`."""
    policies = stored.get("policies")
    if not isinstance(policies, Mapping):
        return []
    return [own for policy in policies.values() if (own := _look_up(policy, key))]


def _list_inherited_variables(
    stored: Mapping[str, Any], eval_config: Mapping[str, Any]
) -> Iterator[_Use]:
    """Yield the variables of `env_config`, which the evaluation envs get beside `eval_config`."""
    config = stored.get("env_config")
    for setting, leaf in flatten({"env_config": config}):
        for name in variables_in(leaf):
            what = f"expand ${{env:{name}}} beside eval.env_config"
            yield _Use(setting, what, [stored.get("env"), config, eval_config], is_variable=True)


def _look_up(settings: Any, key: str) -> Any:
    """Return a setting by its dotted name, or None."""
    for name in key.split("."):
        settings = settings.get(name) if isinstance(settings, Mapping) else None
    return settings


def _list_names(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each name in a setting, and any arguments that come with it."""
    if isinstance(value, Mapping):
        for name, arguments in value.items():
            yield from ((each, arguments) for each, _ in _list_names(name))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _list_names(item)
    elif isinstance(value, str) and not is_unnamed(value):
        yield value.strip(), None


def _imports(key: str, name: str) -> bool:
    """Say whether following a name would import a module that it chooses."""
    if ":" in name:
        return True
    # An env may also be a module or a file. See `pettingzoo_lookup.find_module`.
    is_module = all(word.isidentifier() for word in name.split("."))
    is_importable = "." in name or Path(f"{name}.py").is_file()
    return key.endswith("env") and (name.endswith(".py") or (is_module and is_importable))


def _import_use(key: str, name: str, arguments: Any) -> _Use:
    module_or_file = name.rpartition(":")[0] or name
    module = None if module_or_file.endswith(".py") else module_or_file.partition(".")[0]
    return _Use(key, f"import {name}", arguments, module)


def _needs_no_trust(use: _Use) -> bool:
    """Say whether a use imports one of our classes or Gymnasium's, or an installed env."""
    name = use.what.removeprefix("import ")
    if use.module is None or _shadowing_folder(use.module):
        return False
    is_env = use.setting.endswith("env") and _ENV_ID.fullmatch(name) is not None
    return _is_built_in(name) or (is_env and _is_env_package(use.module))


def _is_built_in(name: str) -> bool:
    is_ours = name in BUILT_IN_PATHS or name in _OWN_ENVS
    return is_ours or _GYMNASIUMS_CLASS.fullmatch(name) is not None


@cache
def _is_env_package(module: str) -> bool:
    """Say whether a module is of an installed distribution that builds on Gymnasium."""
    for distribution in packages_distributions().get(module, ()):
        if any(map(_ENV_LIBRARY.match, [distribution, *(requires(distribution) or ())])):
            return True
    return False


def _shadowing_folder(module: str | None) -> str:
    """Return the current folder, if the module would be imported from there. Else return ""."""
    return str(Path.cwd()) if module and is_in_current_folder(module) else ""


def _imported_folders(module: str | None) -> set[str]:
    """Return each value that `_shadowing_folder` may have later, for the same code."""
    folders = {"", _shadowing_folder(module)}
    imported = sys.modules.get(module or "")
    if imported:
        places = getattr(imported, "__path__", None) or [getattr(imported, "__file__", None)]
        folders |= {str(Path(place).parent.resolve()) for place in places if place}
    return folders


def _keys(use: _Use, run: Path, folder: str) -> list[str]:
    """Return the entries of the record, any of which allows a use.

    In a run's own folder, the user may edit the arguments of code. Those beside a variable say
    where it is sent, so they must be as they were.
    """
    contexts = [use.context] if use.is_variable else [use.context, {"in": str(run.resolve())}]
    texts = [
        json.dumps([use.setting, use.what, folder, context], default=str, skipkeys=True)
        for context in contexts
    ]
    return [hashlib.sha256(text.encode()).hexdigest() for text in texts]


def _is_recorded(use: _Use, run: Path) -> bool:
    """Say whether the user has trained with this use, or accepted it."""
    keys = _keys(use, run, _shadowing_folder(use.module))
    return any(str(path) in _accepted or os.path.lexists(path) for path in map(_entry, keys))


def _record(uses: list[_Use], run: Path) -> None:
    """Add `uses` to the user's record. If it can't be written, they hold for this process only."""
    entries = [
        _entry(key)
        for use in uses
        if not _is_built_in(use.what.removeprefix("import "))
        for folder in _imported_folders(use.module)
        for key in _keys(use, run, folder)
    ]
    _accepted.update(map(str, entries))
    try:
        for entry in entries:
            entry.parent.mkdir(0o700, parents=True, exist_ok=True)
            entry.touch()
    except OSError as error:
        log.warning("can't note in %s that this run is yours: %s", entry.parent, error.strerror)


def _entry(key: str) -> Path:
    """Return the path of the empty file whose presence records `key`."""
    return state_folder() / "trusted" / key
