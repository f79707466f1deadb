"""The problems that `asyncrl check` can find in an env, each with its remedy.

The trial calls these with what it has seen: an exception, the spaces, or the result of a call.
"""

import inspect
import io
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.utils import passive_env_checker as gymnasium_checker

from asyncrl.data.spaces import MASK, Spaces, has_mask, leaves
from asyncrl.data.trees import Tree, follow, path_name
from asyncrl.envs.masks import METHOD, count_options
from asyncrl.envs.proxy_wrappers import takes_turns
from asyncrl.envs.validation import (
    BadValue,
    LossyCast,
    NotFinite,
    NotOneReward,
    OldInterface,
    WrongShape,
)
from asyncrl.stats.faults import Fault
from asyncrl.wire import message

_PACKAGE = Path(__file__).parents[1]


@message
class Problem:
    """Something that is wrong with an env, and what to do about it."""

    what: str
    """The end of a sentence that begins with "It". Any value that it quotes follows a colon."""
    remedy: str
    is_error: bool = False
    """Whether it stands in the way of training. If not, it is a warning."""
    quotes_checker: bool = False
    """Whether what follows the colon is the complaint of another library's checker."""

    @property
    def kind(self) -> str:
        """What is the same in problems that differ only in the value that they quote."""
        return self.what if self.quotes_checker else self.what.partition(": ")[0]


# Exceptions.

_OLD_INTERFACE = (
    "That is Gym's old interface. Define reset(self, *, seed=None, options=None) to return "
    "(observation, info), and have step return (observation, reward, terminated, truncated, info)."
)
_REMEDIES: dict[type[BadValue], str] = {
    OldInterface: _OLD_INTERFACE,
    NotOneReward: "A learner needs one number. SumRewards can also take weights.",
    WrongShape: "Make observation_space's shape that of what is returned.",
}


class Defect(BadValue):
    """A mistake in an env that the trial finds by itself, and so knows the remedy for."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(what)
        self.remedy = remedy


def explain_error(error: Exception, *, is_survivable: bool = False) -> Problem:
    """Describe an exception from an env, and point to the line that raised it.

    If training could rebuild the env and go on, `is_survivable` makes it a warning. A bad value
    is always an error.
    """
    if isinstance(error, BadValue):
        return Problem(str(error), _remedy_for_bad_value(error), is_error=True)
    what = Fault.of("it", error).what
    frame = _telling_frame(error)
    if frame and "to unpack (expected" in what and "gymnasium/wrappers" in frame.filename:
        what = "returned too few or too many values from step or reset"
        return Problem(what, _OLD_INTERFACE, is_error=True)
    advice = []
    if frame:
        advice.append(f"See {frame.filename}, line {frame.lineno}.")
    if is_survivable:
        advice.append("Training rebuilds the env and goes on.")
    return Problem(what, " ".join(advice), is_error=not is_survivable)


def _remedy_for_bad_value(error: BadValue) -> str:
    if isinstance(error, Defect):
        return error.remedy
    if isinstance(error, LossyCast):
        return "A network would see only the rounded values."
    if isinstance(error, NotFinite):
        return (
            "Look for a division by zero. If the state can blow up, end the episode before it does."
        )
    return _REMEDIES.get(type(error), "Make it agree with its spaces.")


def _telling_frame(error: Exception) -> traceback.FrameSummary | None:
    """Return the innermost frame of the user's own code, or else of any library but this one."""
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
    outside = [frame for frame in frames if not Path(frame.filename).is_relative_to(_PACKAGE)]
    installed = (sys.prefix, sys.base_prefix)
    users = [frame for frame in outside if not frame.filename.startswith(installed)]
    candidates = users or outside
    return candidates[-1] if candidates else None


# The env's interface, and its values.


def require_gymnasium_spaces(env: Any) -> None:
    """Raise `Defect` unless both of the env's spaces are Gymnasium's."""
    for space in (env.observation_space, env.action_space):
        if not isinstance(space, spaces.Space):
            raise Defect(
                f"has a {type(space).__module__}.{type(space).__name__} for a space",
                "Use those of gymnasium.spaces, and subclass gymnasium.Env.",
            )


def require_seed_parameter(env: Any) -> None:
    """Raise `Defect` unless the env's own `reset`, beneath any wrappers, can be given a seed."""
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters.values()
    if not any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters):
        raise Defect("has a reset that takes no seed", _OLD_INTERFACE)


def require_finite_reward(reward: float) -> None:
    """Raise `Defect` if the reward is NaN or infinite."""
    if not np.isfinite(reward):
        raise Defect(
            f"returned the reward {reward}",
            "Return a finite reward: look for a division by zero, or a state that blows up.",
        )


def check_bounds(env_spaces: Spaces, observation: Tree) -> Iterator[Problem]:
    """Yield a warning for each entry of an observation that lies outside its `Box`."""
    for path, leaf in leaves(env_spaces.observation):
        values = follow(observation, path)
        if isinstance(leaf, spaces.Box) and ((values < leaf.low) | (values > leaf.high)).any():
            entry = f" '{path_name(path)}'" if path else ""
            remedy = "Widen the space's bounds, or clip it. Until then, asyncrl takes it as it is."
            yield Problem(f"returned an observation{entry} beyond its space's bounds", remedy)


# Action masks.

_MASK_WORDS = re.compile("mask|legal|valid|avail|allow|feasible", re.IGNORECASE)


def find_unused_masks(base: Any, env_spaces: Spaces, info: Any) -> Iterator[Problem]:
    """Yield a warning for each likely action mask under a name that training does not look for.

    A likely mask has a telling name, and an entry for each option. `base` is the env without its
    wrappers, and `info` is from its first reset.
    """
    options = count_options(env_spaces.action)
    if not options or has_mask(env_spaces.observation):
        return
    places = {
        path_name(path): "its observation"
        for space in (env_spaces.observation, base.observation_space)
        for path, leaf in leaves(space)
        if np.prod(leaf.shape or ()) == options
    }
    if isinstance(info, Mapping):
        for key, value in info.items():
            with suppress(ValueError):  # It is ragged.
                if np.size(value) == options and np.isin(value, (0, 1)).all():
                    places[str(key)] = "its info"
    for key, place in places.items():
        if _MASK_WORDS.search(key):
            yield Problem(
                f"has what looks like an action mask in {place}, '{key}', which goes unused",
                f"To have it obeyed, add --set model.mask={key}, or name it {MASK}.",
            )
    for name in dir(type(base)):
        is_about_actions = re.search("mask|action|move", name) and not name.startswith("_")
        if is_about_actions and _MASK_WORDS.search(name):
            yield Problem(
                f"has {name}, which looks like an action mask and goes unused",
                f"To have it obeyed, define {METHOD}() to return a flag for each option.",
            )


# Gymnasium's and PettingZoo's own checkers.

_PETTINGZOO_CYCLES = 20
# By a phrase in the warning of Gymnasium's checker.
_CHECKER_REMEDIES = {
    "obs returned": (
        "Return np.asarray(observation, dtype=space.dtype). Until then, asyncrl converts it."
    ),
    "signal": "Return bool(terminated) and bool(truncated).",
    "reward": "Return float(reward).",
    "dictionary": "Return a dict as info, even an empty one.",
    "values are equal": "Widen those bounds, unless the entries are meant to be constant.",
}
_USUAL_CHECKER_REMEDY = "Training may work all the same, but other libraries can differ."
# Warnings with these phrases are dropped, because our own checks say the same more exactly.
_COVERED_ELSEWHERE = ("is not within the observation space", "NaN value", "inf value")


def check_spaces(env: Any) -> Iterator[Problem]:
    """Yield what Gymnasium's checker says of the env's spaces."""
    yield from _ask_gymnasium(
        partial(gymnasium_checker.check_observation_space, env.observation_space)
    )
    yield from _ask_gymnasium(partial(gymnasium_checker.check_action_space, env.action_space))


def check_result(env: Any, call: str, result: Any) -> Iterator[Problem]:
    """Yield what Gymnasium's checker says of the `result` of a "reset" or a "step".

    The checker calls an object that only echoes the result, so a coroutine env can be checked too.
    """
    echo: Any = SimpleNamespace(
        observation_space=env.observation_space,
        reset=lambda seed=None, options=None: result,
        step=lambda action: result,
    )
    if call == "reset":
        return _ask_gymnasium(partial(gymnasium_checker.env_reset_passive_checker, echo))
    return _ask_gymnasium(partial(gymnasium_checker.env_step_passive_checker, echo, None))


def check_pettingzoo_api(env: Any) -> Iterator[Problem]:
    """Play an env of many agents through PettingZoo's checker, and yield its failure, if any.

    Its warnings are left out. They are about style, such as how agents are named.
    """
    try:
        tests = import_module("pettingzoo.test")
        test = tests.api_test if takes_turns(env) else tests.parallel_api_test
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            test(env, _PETTINGZOO_CYCLES)
    except ImportError as error:
        remedy = f"Install it with: pip install {str(error.name).partition('.')[0]}"
        yield Problem(f"can't be put to PettingZoo's checker, which needs {error.name}", remedy)
    except Exception as error:
        what = f"fails PettingZoo's checker: {error!r}"
        yield Problem(what, _USUAL_CHECKER_REMEDY, quotes_checker=True)


def _ask_gymnasium(checker: Callable[[], object]) -> Iterator[Problem]:
    """Run one of Gymnasium's checks, and yield a warning for each thing that it warns or raises."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            checker()
        except Exception as error:
            warnings.warn(str(error), stacklevel=1)
    for warning in caught or ():
        text = re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)).strip().rstrip(".")
        if any(phrase in text for phrase in _COVERED_ELSEWHERE):
            continue
        remedies = (remedy for phrase, remedy in _CHECKER_REMEDIES.items() if phrase in text)
        remedy = next(remedies, _USUAL_CHECKER_REMEDY)
        # Without the method's name, the same complaint about `reset` and `step` is said once.
        text = re.sub(r"by the `\w+\(\)` method ", "", text)
        yield Problem(f"is faulted by Gymnasium's checker: {text}", remedy, quotes_checker=True)
