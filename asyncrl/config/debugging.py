"""What `debug=true` changes: all runs in this process, and nothing is restarted or timed out."""

from typing import Any, TypeVar

from asyncrl.config.schema import USUAL_ENVS, Settings
from asyncrl.envs.heartbeat import CALLS

Schema = TypeVar("Schema", bound=Settings)


def for_debugging(settings: Schema) -> Schema:
    """Return settings under which a debugger can stop anywhere in the user's code."""
    timeouts = dict.fromkeys(f"{call}_timeout" for call in CALLS[1:])
    sections: dict[str, dict[str, Any]] = {
        "faults": {"restart": False, **timeouts},
        "inference": {"place": "main", "threads": 0},
        "replay": {"place": "main"},
        # A traced update would run its Python only the first time.
        "learner": {"place": "main", "trace": False},
    }
    changes = {
        name: getattr(settings, name).model_copy(update=own) for name, own in sections.items()
    }
    changes |= {"workers": 0, "learners": 1, "listen": None, "launcher": None}
    changes["episode_timeout"] = None
    if not settings.is_vector:
        changes["vectorize"] = "sync"
    if settings.vectorize == "async":  # Its copies may be unable to share a process.
        changes["envs"] = 1
    elif not (settings.envs or settings.simulators.listen):  # They were all to be guests'.
        changes["envs"] = USUAL_ENVS
    return settings.model_copy(update=changes)
